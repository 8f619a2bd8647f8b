//! The declarations of `modelbay.h`.

use std::ffi::{c_char, c_int, c_void};

#[repr(C)]
pub struct Engine {
    _opaque: [u8; 0],
}

pub type Callback = unsafe extern "C" fn(json: *const c_char, user: *mut c_void) -> c_int;

pub const OK: c_int = 0;
pub const BAD_REQUEST: c_int = 1;
pub const BAD_BUNDLE: c_int = 2;

extern "C" {
    pub fn modelbay_open(
        folder: *const c_char,
        threads: c_int,
        engine: *mut *mut Engine,
        error: *mut *mut c_char,
    ) -> c_int;
    pub fn modelbay_chat(
        engine: *mut Engine,
        request: *const c_char,
        callback: Callback,
        user: *mut c_void,
        error: *mut *mut c_char,
    ) -> c_int;
    pub fn modelbay_stop(engine: *mut Engine);
    pub fn modelbay_close(engine: *mut Engine);
    pub fn modelbay_free(error: *mut c_char);
}
