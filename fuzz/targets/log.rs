//! An allocation log, in any encoding. Its events must come in the order of their lines.

#![no_main]

#[expect(dead_code, reason = "no file is opened")]
#[path = "../../crates/cli/src/input.rs"]
mod input;
#[path = "../../crates/cli/src/replay/log.rs"]
mod log;
#[path = "../../crates/cli/src/replay/size.rs"]
mod size;
#[path = "../../crates/cli/src/replay/text.rs"]
mod text;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(input) = input::Input::new(std::io::Cursor::new(bytes.to_vec())) {
        assert!(
            log::Log::new(text::Lines::new(input.text))
                .map_while(Result::ok)
                .map(|event| event.line)
                .is_sorted_by(|a, b| a < b)
        );
    }
});
