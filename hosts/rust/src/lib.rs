//! Runs a bundle from `modelbay package`. Requests and replies are OpenAI's chat JSON.
//!
//! ```no_run
//! # use std::ops::ControlFlow;
//! let mut engine = modelbay::Engine::open("bundle")?;
//! let request = r#"{"messages": [{"role": "user", "content": "Hi"}], "stream": true}"#;
//! engine.chat(request, |chunk| {
//!     println!("{chunk}");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), modelbay::Error>(())
//! ```
#![warn(missing_docs)]

mod sys;

use std::any::Any;
use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::ops::ControlFlow;
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::{fmt, ptr};

/// What is to blame, with a message that names the cause.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Error {
    /// The request cannot be answered. The engine goes on working.
    Request(String),
    /// The bundle is missing, damaged, or made for another machine.
    Bundle(String),
    /// The device failed, or memory ran out.
    Failed(String),
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Request(message) | Self::Bundle(message) | Self::Failed(message)) = self;
        out.write_str(message)
    }
}

impl std::error::Error for Error {}

/// A model, and the state of one conversation.
#[derive(Debug)]
pub struct Engine(Arc<Handle>);

/// Ends an engine's reply from another thread. It does not keep the engine open.
#[derive(Debug, Clone)]
pub struct Stopper(Weak<Handle>);

#[derive(Debug)]
struct Handle(*mut sys::Engine);

// SAFETY: the library lets any thread use an engine.
unsafe impl Send for Handle {}
// SAFETY: chatting takes `&mut Engine`, so only `modelbay_stop` is ever called beside it.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this was the last reference, so no other call is under way.
        unsafe { sys::modelbay_close(self.0) }
    }
}

impl Engine {
    /// Checks and loads a bundle, to run on every core. A bundle holds machine code, so open
    /// only one that you trust, and do not write into its files while it is open.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::with_threads(folder, 0)
    }

    /// As [`Engine::open`], with so many threads. 0 means one for each core.
    pub fn with_threads(folder: impl AsRef<Path>, threads: u16) -> Result<Self, Error> {
        let folder = folder.as_ref().to_str().and_then(|x| CString::new(x).ok());
        let folder = folder.ok_or_else(|| {
            Error::Bundle("The folder's path must be UTF-8, without a zero byte.".into())
        })?;
        let (mut engine, mut error) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are valid during the call, and `error` is the call's own.
        unsafe {
            let status =
                sys::modelbay_open(folder.as_ptr(), threads.into(), &mut engine, &mut error);
            into_result(status, error)?;
        }
        Ok(Self(Arc::new(Handle(engine))))
    }

    /// Answers a request. With `"stream": true`, `receive` gets each chunk and may break off the
    /// reply. Otherwise it is called once, with the whole reply.
    pub fn chat(
        &mut self,
        request: &str,
        mut receive: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let request = CString::new(request)
            .map_err(|_| Error::Request("The request is not JSON: it has a zero byte.".into()))?;
        let mut receiver = Receiver {
            receive: &mut receive,
            panic: None,
        };
        let (user, mut error) = (ptr::from_mut(&mut receiver).cast(), ptr::null_mut());
        // SAFETY: the engine is open, and the library forgets the pointers when it returns.
        let result = unsafe {
            let status = sys::modelbay_chat(self.0 .0, request.as_ptr(), forward, user, &mut error);
            into_result(status, error)
        };
        receiver.panic.map_or(result, |panic| resume_unwind(panic))
    }

    /// A way to stop this engine's replies while [`Engine::chat`] runs.
    pub fn stopper(&self) -> Stopper {
        Stopper(Arc::downgrade(&self.0))
    }
}

impl Stopper {
    /// Ends the reply that is under way, if any, with the `finish_reason` "abort".
    pub fn stop(&self) {
        if let Some(handle) = self.0.upgrade() {
            // SAFETY: the engine stays open while `handle` lives.
            unsafe { sys::modelbay_stop(handle.0) }
        }
    }
}

struct Receiver<'a> {
    receive: &'a mut dyn FnMut(&str) -> ControlFlow<()>,
    /// A panic must not unwind through C, so it waits here until the library has returned.
    panic: Option<Box<dyn Any + Send>>,
}

/// `user` must point to a [`Receiver`].
unsafe extern "C" fn forward(json: *const c_char, user: *mut c_void) -> c_int {
    let receiver = &mut *user.cast::<Receiver<'_>>();
    let json = CStr::from_ptr(json).to_string_lossy();
    match catch_unwind(AssertUnwindSafe(|| (receiver.receive)(&json))) {
        Ok(flow) => flow.is_break().into(),
        Err(panic) => {
            receiver.panic = Some(panic);
            1
        }
    }
}

/// Frees `error`, which must be null or a message from the library.
unsafe fn into_result(status: c_int, error: *mut c_char) -> Result<(), Error> {
    let message = match error.is_null() {
        true => "Out of memory.".into(),
        false => CStr::from_ptr(error).to_string_lossy().into_owned(),
    };
    sys::modelbay_free(error);
    match status {
        sys::OK => Ok(()),
        sys::BAD_REQUEST => Err(Error::Request(message)),
        sys::BAD_BUNDLE => Err(Error::Bundle(message)),
        _ => Err(Error::Failed(message)),
    }
}
