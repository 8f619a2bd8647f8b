"""Child processes, and all that depends on the operating system.

`child` starts, watches and ends a process; `parent` is that process's side of it; `channel` is the
protocol between the two. `resources` tells what this process may use. The system calls are in
`posix` and `cgroups`, so a port to another system replaces those two.
"""
