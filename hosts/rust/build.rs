//! Finds libmodelbay under `MODELBAY_PREFIX`, or else where the linker looks anyway.

fn main() {
    println!("cargo:rerun-if-env-changed=MODELBAY_PREFIX");
    println!("cargo:rustc-link-lib=modelbay");
    if let Ok(prefix) = std::env::var("MODELBAY_PREFIX") {
        println!("cargo:rustc-link-search=native={prefix}/lib");
        // Cargo applies this only to the crate's own example and tests.
        println!("cargo:rustc-link-arg=-Wl,-rpath,{prefix}/lib");
    }
}
