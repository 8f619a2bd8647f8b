; The thread-local storage, mutex and condition variable of pool.ll, on Linux and macOS.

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

define internal void @create_key(ptr %key) {
  call i32 @pthread_key_create(ptr %key, ptr null)
  ret void
}
define internal ptr @get_own(i64 %key) {
  %value = call ptr @pthread_getspecific(i64 %key)
  ret ptr %value
}
define internal void @set_own(i64 %key, ptr %value) {
  call i32 @pthread_setspecific(i64 %key, ptr %value)
  ret void
}
; Initialize the mutex and the condition variable on which idle workers sleep.
define internal void @create_bed(ptr %mutex, ptr %condition) {
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}
define internal void @lock(ptr %mutex) {
  call i32 @pthread_mutex_lock(ptr %mutex)
  ret void
}
define internal void @unlock(ptr %mutex) {
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}
define internal void @sleep_on(ptr %condition, ptr %mutex) {
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  ret void
}
define internal void @wake_all(ptr %condition) {
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}
define internal void @yield_core() {
  call i32 @sched_yield()
  ret void
}
