"""Child processes, and everything that depends on the operating system.

`child` starts, watches and ends a process; `parent` is what that process uses to talk to its
parent; `channel` is the protocol between the two. `resources` reports the memory and cores that
this process may use. `native` is the module with the system calls: `posix` or `windows`.
"""

import sys

if sys.platform == "win32":
    from modelbay.system import windows as native
else:
    from modelbay.system import posix as native

__all__ = ["native"]
