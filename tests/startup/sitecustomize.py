"""Python runs this as each of the tests' processes starts, Ray's too, since `conftest.py` puts it on their path.

By default, the collector walks through torch's objects again and again as they are imported, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)
