; The thread-local storage, mutex and condition variable of pool.ll, on Windows.

declare i32 @TlsAlloc()
declare ptr @TlsGetValue(i32)
declare i32 @TlsSetValue(i32, ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeAllConditionVariable(ptr)
declare i32 @SwitchToThread()

define internal void @create_key(ptr %key) {
  %index = call i32 @TlsAlloc()
  store i32 %index, ptr %key
  ret void
}
define internal ptr @get_own(i64 %key) {
  %index = trunc i64 %key to i32
  %value = call ptr @TlsGetValue(i32 %index)
  ret ptr %value
}
define internal void @set_own(i64 %key, ptr %value) {
  %index = trunc i64 %key to i32
  call i32 @TlsSetValue(i32 %index, ptr %value)
  ret void
}
; Initialize the mutex and the condition variable on which idle workers sleep.
define internal void @create_bed(ptr %mutex, ptr %condition) {
  ret void  ; Zeroed memory is already a valid SRW lock and condition variable.
}
define internal void @lock(ptr %mutex) {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret void
}
define internal void @unlock(ptr %mutex) {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret void
}
define internal void @sleep_on(ptr %condition, ptr %mutex) {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)
  ret void
}
define internal void @wake_all(ptr %condition) {
  call void @WakeAllConditionVariable(ptr %condition)
  ret void
}
define internal void @yield_core() {
  call i32 @SwitchToThread()
  ret void
}
