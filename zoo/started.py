"""When this process imported the zoo. A file written since may differ from the loaded code."""

import time

AT = time.time()
