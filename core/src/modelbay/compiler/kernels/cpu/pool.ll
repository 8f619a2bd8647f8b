; The thread pool that runs TVM's parallel loops.
;
; The caller and the workers claim tasks from one counter, so a worker that the operating system
; has put aside holds nobody up. An idle worker spins, then yields, then sleeps.
; modelbay/runtime/threads.py owns the memory and the threads.

%Task = type { i64, ptr, i64 }  ; its number, then TVM's environment: unused, and the task count
%Pool = type {
  i32, [15 x i32],              ; 0: tasks left to claim
  i32, [15 x i32],              ; 2: tasks done
  ptr, ptr,                     ; 4, 5: the loop's function and its data
  i32, i32, i32, i32,           ; 6: tasks a launch, 7: one failed, 8: sleepers, 9: stop
  [16 x i64], [16 x i64],       ; 10: mutex, 11: condition
  [1024 x %Task]                ; 12
}

@current = internal global i64 0  ; the pthread key under which a thread keeps its pool
@hook = private constant [27 x i8] c"__TVMBackendParallelLaunch\00"
@kind = private constant [12 x i8] c"MemoryError\00"
@text = private constant [16 x i8] c"a kernel failed\00"

declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @TVMBackendParallelLaunch(ptr, ptr, i32)
declare i32 @TVMFFIEnvModRegisterContextSymbol(ptr, ptr)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

; Wait a moment. After a while, let another thread have the core: it may hold the awaited task.
define internal void @idle(i32 %turn) {
  %early = icmp ult i32 %turn, $SPINS
  br i1 %early, label %spin, label %yield
spin:
  call void asm sideeffect "$PAUSE", ""()
  ret void
yield:
  call i32 @sched_yield()
  ret void
}

; Run tasks until none is left to claim. Returns whether it ran any.
define internal i1 @drain(ptr %pool) {
entry:
  %done = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %function.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %data.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %count.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %failed = getelementptr %Pool, ptr %pool, i32 0, i32 7
  br label %look
look:
  %ran = phi i1 [ false, %entry ], [ true, %finish ]
  %seen = load atomic i32, ptr %pool monotonic, align 4
  %some = icmp sgt i32 %seen, 0
  br i1 %some, label %claim, label %out
claim:
  %left = atomicrmw sub ptr %pool, i32 1 acquire
  %mine = icmp sgt i32 %left, 0
  br i1 %mine, label %run, label %out
run:
  %count = load i32, ptr %count.at
  %place = sub i32 %count, %left
  %task = getelementptr %Pool, ptr %pool, i32 0, i32 12, i32 %place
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
  atomicrmw add ptr %done, i32 1 release
  br label %look
out:
  ret i1 %ran
}

define internal void @wake(ptr %pool) {
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 8
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 0, ptr %sleepers seq_cst, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}

define internal i32 @launch(ptr %function, ptr %data, i32 %wanted) {
entry:
  %key = load i64, ptr @current
  %pool = call ptr @pthread_getspecific(i64 %key)
  %foreign = icmp eq ptr %pool, null
  br i1 %foreign, label %forward, label %publish
forward:                        ; some other TVM library in this process
  %result = call i32 @TVMBackendParallelLaunch(ptr %function, ptr %data, i32 %wanted)
  ret i32 %result
publish:
  %done = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %function.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %data.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %count.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %failed = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %count = load i32, ptr %count.at
  store ptr %function, ptr %function.at
  store ptr %data, ptr %data.at
  store atomic i32 0, ptr %failed monotonic, align 4
  store atomic i32 0, ptr %done monotonic, align 4
  store atomic i32 %count, ptr %pool seq_cst, align 4
  %asleep = load atomic i32, ptr %sleepers seq_cst, align 4
  %nobody = icmp eq i32 %asleep, 0
  br i1 %nobody, label %work, label %rouse
rouse:
  call void @wake(ptr %pool)
  br label %work
work:
  call i1 @drain(ptr %pool)
  br label %check
check:
  %turn = phi i32 [ 0, %work ], [ %next, %wait ]
  %finished = load atomic i32, ptr %done acquire, align 4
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

; The functions below follow tvm-ffi's calling convention. Their argument is the pool's address.
define internal ptr @argument(ptr %arguments) {
  %value = getelementptr i8, ptr %arguments, i64 8
  %pool = load ptr, ptr %value
  ret ptr %pool
}

; Once a process: route the parallel loops of libraries loaded from now on through @launch.
define i32 @__tvm_ffi_install(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  call i32 @pthread_key_create(ptr @current, ptr null)
  %status = call i32 @TVMFFIEnvModRegisterContextSymbol(ptr @hook, ptr @launch)
  ret i32 %status
}

define i32 @__tvm_ffi_initialize(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %pool = call ptr @argument(ptr %arguments)
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret i32 0
}

; Make this the pool of the calling thread; the address 0 takes it away.
define i32 @__tvm_ffi_attach(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %pool = call ptr @argument(ptr %arguments)
  %key = load i64, ptr @current
  call i32 @pthread_setspecific(i64 %key, ptr %pool)
  ret i32 0
}

define i32 @__tvm_ffi_stop(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %pool = call ptr @argument(ptr %arguments)
  %stop = getelementptr %Pool, ptr %pool, i32 0, i32 9
  store atomic i32 1, ptr %stop seq_cst, align 4
  call void @wake(ptr %pool)
  ret i32 0
}

; A worker's whole life.
define i32 @__tvm_ffi_work(ptr %self, ptr %arguments, i32 %count, ptr %result) {
entry:
  %pool = call ptr @argument(ptr %arguments)
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %stop = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  br label %look
look:
  %turn = phi i32 [ 0, %entry ], [ 0, %look ], [ %next, %wait ], [ 0, %resume ]
  %ran = call i1 @drain(ptr %pool)
  br i1 %ran, label %look, label %wait
wait:
  call void @idle(i32 %turn)
  %next = add i32 %turn, 1
  %patient = icmp ult i32 %next, $TURNS
  br i1 %patient, label %look, label %tired
tired:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %sleepers seq_cst, align 4
  %left = load atomic i32, ptr %pool seq_cst, align 4
  %stopping = load atomic i32, ptr %stop seq_cst, align 4
  %none = icmp sle i32 %left, 0
  %running = icmp eq i32 %stopping, 0
  %rest = and i1 %none, %running
  br i1 %rest, label %sleep, label %unlock
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %unlock
unlock:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br i1 %running, label %resume, label %out
resume:
  br label %look
out:
  ret i32 0
}
