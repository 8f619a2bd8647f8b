//! chat BUNDLE REQUEST...: answers each request in turn, and prints each chunk on a line.

use std::io::Write;
use std::ops::ControlFlow;
use std::process::ExitCode;

fn answer(bundle: &str, requests: &[String]) -> Result<(), modelbay::Error> {
    let mut engine = modelbay::Engine::open(bundle)?;
    requests.iter().try_for_each(|request| {
        engine.chat(request, |chunk| {
            match writeln!(std::io::stdout(), "{chunk}") {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            }
        })
    })
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [bundle, requests @ ..] = arguments.as_slice() else {
        eprintln!(r#"usage: chat BUNDLE '{{"messages": [...], "stream": true}}'..."#);
        return ExitCode::FAILURE;
    };
    match answer(bundle, requests) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
