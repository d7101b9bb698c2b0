//! Words a failure for the user.

/// The failure and its causes. An error of the library ends the list, since its message includes its own cause.
pub fn of(error: &anyhow::Error) -> String {
    let own = error.chain().position(|cause| cause.is::<vaddr::Error>());
    let causes = error.chain().take(own.map_or(usize::MAX, |at| at + 1));
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

#[test]
fn the_systems_message_appears_once() {
    let error = anyhow::Error::from(vaddr::Error::from(std::io::Error::other("no disk")))
        .context("cannot save");
    assert_eq!(of(&error), "cannot save: no disk");
}
