import os
import sys

import numpy as np
import rows

import distribute

if "TF_CONFIG" not in os.environ:
    sys.exit(distribute.cluster.launch([sys.executable, __file__], num_workers=2))

strategy = distribute.MultiWorkerMirroredStrategy()
values = strategy.experimental_distribute_values_from_function(
    lambda context: np.sum(rows.of(context.replica_id_in_sync_group), dtype=np.float32)
)
print("total", strategy.reduce("SUM", values, axis=None))
