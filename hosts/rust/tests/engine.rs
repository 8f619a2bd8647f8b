//! `MODELBAY_BUNDLE` names a bundle for this machine. tests/hosts/test_native.py makes one.

use modelbay::{Engine, Error};
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{catch_unwind, AssertUnwindSafe};

const ENDLESS: &str = r#"{"messages": [{"role": "user", "content": "Hi"}], "stream": true,
    "temperature": 0, "ignore_eos": true, "return_token_ids": true}"#;
const SHORT: &str = r#"{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3,
    "temperature": 0, "ignore_eos": true, "return_token_ids": true}"#;

fn open() -> Engine {
    Engine::open(std::env::var("MODELBAY_BUNDLE").unwrap()).unwrap()
}

fn choices(engine: &mut Engine) -> String {
    let mut reply = String::new();
    let keep = |json: &str| {
        reply = json.to_owned();
        Continue(())
    };
    engine.chat(SHORT, keep).unwrap();
    reply[reply.find("choices").unwrap()..reply.find("usage").unwrap()].to_owned()
}

#[test]
fn errors_say_what_is_to_blame() {
    assert!(matches!(Engine::open("nowhere"), Err(Error::Bundle(_))));
    for request in ["{", "{}", "\0"] {
        let result = open().chat(request, |_| panic!("no chunk is due"));
        assert!(matches!(result, Err(Error::Request(_))));
    }
}

#[test]
fn an_engine_outlives_a_break_and_a_panic() {
    let (mut engine, mut chunks) = (open(), 0);
    let expected = choices(&mut engine);
    let once = |_: &str| {
        chunks += 1;
        Break(())
    };
    engine.chat(ENDLESS, once).unwrap();
    assert_eq!(chunks, 1);
    assert!(catch_unwind(AssertUnwindSafe(|| engine.chat(ENDLESS, |_| panic!()))).is_err());
    let on_another_thread = std::thread::spawn(move || choices(&mut engine));
    assert_eq!(on_another_thread.join().unwrap(), expected);
}

#[test]
fn another_thread_stops_a_reply() {
    let (mut engine, mut last) = (open(), String::new());
    let stopper = engine.stopper();
    let stop = |json: &str| {
        last = json.to_owned();
        std::thread::scope(|scope| scope.spawn(|| stopper.stop()).join().unwrap());
        Continue(())
    };
    engine.chat(ENDLESS, stop).unwrap();
    assert!(last.contains(r#""finish_reason":"abort""#));
    drop(engine);
    stopper.stop();
}
