; The thread pool that runs TVM's parallel loops.
;
; Each thread owns a range of a loop's tasks. When it has finished those, it steals from the other
; ranges, so a slow core does less, and a descheduled worker holds nobody up. An idle worker spins,
; then yields, then sleeps. modelbay/runtime/threads.py owns the memory and the threads.
;
; compiler/library.py fills in the placeholders, and appends pool_posix.ll or pool_windows.ll.

%Task = type { i64, ptr, i64 }  ; the task's number, then TVM's environment: (unused, task count)
%Range = type { i32, i32, [30 x i32] }  ; tasks left to claim, tasks in all, padding
%Pool = type {
  i32, [31 x i32],              ; 0: tasks done
  ptr, ptr,                     ; 2, 3: the loop's function and its data
  i32, i32, i32, i32,           ; 4: tasks per launch, 5: ranges, 6: a task failed, 7: a worker sleeps
  i32, [23 x i32],              ; 8: stop
  [16 x i64], [16 x i64],       ; 10: mutex, 11: condition
  [256 x %Range],               ; 12: the ranges
  [256 x [32 x %Task]]          ; 13: each range's tasks, in reverse order
}

@current = internal global i64 0  ; the thread-local storage key for a thread's pool
@has_key = internal global i1 false
@hook = private constant [27 x i8] c"__TVMBackendParallelLaunch\00"
@kind = private constant [12 x i8] c"MemoryError\00"
@text = private constant [16 x i8] c"a kernel failed\00"

declare i32 @TVMBackendParallelLaunch(ptr, ptr, i32)
declare i32 @TVMFFIEnvModRegisterContextSymbol(ptr, ptr)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

; Spin once. After many spins, yield instead: the awaited task's thread may need this core.
define internal void @idle(i32 %turn) {
  %early = icmp ult i32 %turn, $SPINS
  br i1 %early, label %spin, label %yield
spin:
  call void asm sideeffect "$PAUSE", ""()
  ret void
yield:
  call void @yield_core()
  ret void
}

; Claim and run tasks until none is left: first from range %first, then from the others.
define internal void @drain(ptr %pool, i32 %first) {
entry:
  %function.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %data.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %ranges.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %failed = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %ranges = load i32, ptr %ranges.at
  br label %look
look:
  %which = phi i32 [ %first, %entry ], [ %which, %finish ], [ %next, %pass ]
  %ran = phi i32 [ 0, %entry ], [ %more, %finish ], [ %ran, %pass ]
  %range = getelementptr %Pool, ptr %pool, i32 0, i32 12, i32 %which
  %seen = load atomic i32, ptr %range monotonic, align 4
  %some = icmp sgt i32 %seen, 0
  br i1 %some, label %claim, label %pass
claim:
  %left = atomicrmw sub ptr %range, i32 1 acquire
  %mine = icmp sgt i32 %left, 0
  br i1 %mine, label %run, label %pass
run:
  %place = sub i32 %left, 1
  %task = getelementptr %Pool, ptr %pool, i32 0, i32 13, i32 %which, i32 %place
  %number = load i32, ptr %task
  %environment = getelementptr %Task, ptr %task, i32 0, i32 1
  %function = load ptr, ptr %function.at
  %data = load ptr, ptr %data.at
  %status = call i32 %function(i32 %number, ptr %environment, ptr %data)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %finish, label %fail
fail:
  store atomic i32 1, ptr %failed monotonic, align 4
  br label %finish
finish:
  %more = add i32 %ran, 1
  br label %look
pass:
  %after = add i32 %which, 1
  %wraps = icmp eq i32 %after, %ranges
  %next = select i1 %wraps, i32 0, i32 %after
  %around = icmp eq i32 %next, %first
  br i1 %around, label %out, label %look
out:
  atomicrmw add ptr %pool, i32 %ran release
  ret void
}

define internal void @wake(ptr %pool) {
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 7
  call void @lock(ptr %mutex)
  store atomic i32 0, ptr %sleepers seq_cst, align 4
  call void @unlock(ptr %mutex)
  call void @wake_all(ptr %condition)
  ret void
}

; Replaces TVMBackendParallelLaunch: publish a loop's tasks, help to run them, and wait for all.
define internal i32 @launch(ptr %function, ptr %data, i32 %wanted) {
entry:
  %key = load i64, ptr @current
  %pool = call ptr @get_own(i64 %key)
  %foreign = icmp eq ptr %pool, null
  br i1 %foreign, label %forward, label %publish
forward:                        ; this thread has no pool, as for another TVM library in the process
  %result = call i32 @TVMBackendParallelLaunch(ptr %function, ptr %data, i32 %wanted)
  ret i32 %result
publish:
  %function.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %data.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %count.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %ranges.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %failed = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %count = load i32, ptr %count.at
  %ranges = load i32, ptr %ranges.at
  store ptr %function, ptr %function.at
  store ptr %data, ptr %data.at
  store atomic i32 0, ptr %failed monotonic, align 4
  store atomic i32 0, ptr %pool monotonic, align 4
  br label %fill
fill:
  %which = phi i32 [ 0, %publish ], [ %following, %fill ]
  %range = getelementptr %Pool, ptr %pool, i32 0, i32 12, i32 %which
  %size.at = getelementptr %Range, ptr %range, i32 0, i32 1
  %size = load i32, ptr %size.at
  store atomic i32 %size, ptr %range release, align 4
  %following = add i32 %which, 1
  %filled = icmp eq i32 %following, %ranges
  br i1 %filled, label %announce, label %fill
announce:
  fence seq_cst
  %asleep = load atomic i32, ptr %sleepers seq_cst, align 4
  %nobody = icmp eq i32 %asleep, 0
  br i1 %nobody, label %work, label %rouse
rouse:
  call void @wake(ptr %pool)
  br label %work
work:
  call void @drain(ptr %pool, i32 0)
  br label %check
check:
  %turn = phi i32 [ 0, %work ], [ %next, %wait ]
  %finished = load atomic i32, ptr %pool acquire, align 4
  %all = icmp eq i32 %finished, %count
  br i1 %all, label %verdict, label %wait
wait:
  call void @idle(i32 %turn)
  %next = add i32 %turn, 1
  br label %check
verdict:
  %failure = load atomic i32, ptr %failed monotonic, align 4
  %fine = icmp eq i32 %failure, 0
  br i1 %fine, label %success, label %error
error:                          ; the worker's own error is local to its thread
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @kind, ptr @text)
  ret i32 -1
success:
  ret i32 0
}

; The functions below follow tvm-ffi's calling convention. Their first argument is the pool's address.
define internal ptr @argument(ptr %arguments) {
  %value = getelementptr i8, ptr %arguments, i64 8
  %pool = load ptr, ptr %value
  ret ptr %pool
}

; Route the parallel loops of libraries loaded from now on through @launch.
define $EXPORT i32 @__tvm_ffi_install(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %done = load i1, ptr @has_key
  br i1 %done, label %route, label %create
create:
  call void @create_key(ptr @current)
  store i1 true, ptr @has_key
  br label %route
route:
  %status = call i32 @TVMFFIEnvModRegisterContextSymbol(ptr @hook, ptr @launch)
  ret i32 %status
}

define $EXPORT i32 @__tvm_ffi_initialize(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %pool = call ptr @argument(ptr %arguments)
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  call void @create_bed(ptr %mutex, ptr %condition)
  ret i32 0
}

; Make this the pool of the calling thread; the address 0 takes it away.
define $EXPORT i32 @__tvm_ffi_attach(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %pool = call ptr @argument(ptr %arguments)
  %key = load i64, ptr @current
  call void @set_own(i64 %key, ptr %pool)
  ret i32 0
}

define $EXPORT i32 @__tvm_ffi_stop(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %pool = call ptr @argument(ptr %arguments)
  %stop = getelementptr %Pool, ptr %pool, i32 0, i32 8
  store atomic i32 1, ptr %stop seq_cst, align 4
  call void @wake(ptr %pool)
  ret i32 0
}

; A worker's main loop, which runs until the pool stops. Its second argument is its range's number.
define $EXPORT i32 @__tvm_ffi_work(ptr %self, ptr %arguments, i32 %count, ptr %result) {
entry:
  %pool = call ptr @argument(ptr %arguments)
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %stop = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  %own.at = getelementptr i8, ptr %arguments, i64 24
  %own = load i32, ptr %own.at
  %range = getelementptr %Pool, ptr %pool, i32 0, i32 12, i32 %own
  br label %look
look:
  %turn = phi i32 [ 0, %entry ], [ 0, %work ], [ %next, %wait ], [ 0, %resume ]
  %seen = load atomic i32, ptr %range monotonic, align 4
  %some = icmp sgt i32 %seen, 0
  br i1 %some, label %work, label %wait
work:
  call void @drain(ptr %pool, i32 %own)
  br label %look
wait:
  call void @idle(i32 %turn)
  %next = add i32 %turn, 1
  %patient = icmp ult i32 %next, $TURNS
  br i1 %patient, label %look, label %tired
tired:
  call void @lock(ptr %mutex)
  store atomic i32 1, ptr %sleepers seq_cst, align 4
  %left = load atomic i32, ptr %range seq_cst, align 4
  %stopping = load atomic i32, ptr %stop seq_cst, align 4
  %none = icmp sle i32 %left, 0
  %running = icmp eq i32 %stopping, 0
  %rest = and i1 %none, %running
  br i1 %rest, label %sleep, label %unlock
sleep:
  call void @sleep_on(ptr %condition, ptr %mutex)
  br label %unlock
unlock:
  call void @unlock(ptr %mutex)
  br i1 %running, label %resume, label %out
resume:
  br label %look
out:
  ret i32 0
}
