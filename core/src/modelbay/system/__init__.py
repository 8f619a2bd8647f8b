"""Child processes, and all that depends on the operating system.

`child` starts, watches and ends a process; `parent` is that process's side of it; `channel` is the
protocol between the two. `resources` tells what this process may use. `native` has the system
calls: it is `posix` or `windows`.
"""

import sys

if sys.platform == "win32":
    from modelbay.system import windows as native
else:
    from modelbay.system import posix as native

__all__ = ["native"]
