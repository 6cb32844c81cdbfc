"""For the tests' short-lived processes: collecting garbage takes a fifth of `import torch`."""

import gc

gc.set_threshold(0)
