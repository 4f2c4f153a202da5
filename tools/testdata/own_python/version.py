import sys

print("Python {}.{}".format(*sys.version_info))
