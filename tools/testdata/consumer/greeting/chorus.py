import os
import sys

from greeting import text

from distribute.cluster import launcher

if "TF_CONFIG" in os.environ:
    print(text.greet())
else:
    sys.exit(launcher.launch([sys.executable, __file__], num_workers=2))
