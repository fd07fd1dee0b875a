//! The command line, as a person sees it.

use std::process::Command;

use syncline_lab::{Bank, Node, assert_has, binary, definition, eventually, pair};

use crate::printed;

/// A terminal of 80 columns, in a tmux server of its own.
struct Terminal(Node);

impl Terminal {
    fn run(node: &Node, settings: &str, words: &str, rows: &str) -> Self {
        let (terminal, data) = (Self(Node::new()), node.data());
        let line = format!("env -u NO_COLOR {settings} {} --data-dir {} {words}", binary().display(), data.display());
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", rows, &line]);
        terminal
    }

    fn command(&self) -> Command {
        let mut command = Command::new("tmux");
        command.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.home.path().join("socket"));
        command
    }

    fn tmux(&self, words: &[&str]) -> String {
        printed(self.command().args(words))
    }

    /// The screen, with its styles and with wrapped lines joined, once it shows the text.
    fn showing(&self, text: &str) -> String {
        let mut screen = String::new();
        eventually(&format!("the screen showed {text}"), || {
            screen = self.tmux(&["capture-pane", "-p", "-e", "-J"]);
            screen.contains(text)
        });
        screen
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.command().arg("kill-server").status();
    }
}

#[test]
fn the_watch_fits_80_columns_and_has_colour_only_on_a_terminal() {
    let ((source, target), mut node) = (pair(Bank::SCHEMA, ""), Node::new());
    node.redefine(&definition("orders-to-reports", &source, &target));
    node.wait();
    let _load = Bank::open(&source, &target);
    let [coloured, plain, low] = [("", "24"), ("NO_COLOR=1", "24"), ("", "6")]
        .map(|(settings, rows)| Terminal::run(&node, settings, "status --watch", rows));
    assert_has(&coloured.showing("█"), &["\x1b[32mimporting"]);
    let screen = plain.showing("█");
    assert_has(&screen, &["orders-to-reports  importing", "CHANGES/S", "PEAK"]);
    assert!(screen.lines().all(|line| line.chars().count() <= 80) && !screen.contains('\x1b'), "{screen}");
    assert_has(&low.showing("shows the rest"), &["nodes are up"]);
    for words in [&["status"][..], &["node", "list"], &["run", "--help"], &["pause", "unknown"]] {
        let outcome = node.attempt(words);
        assert!(!(outcome.out + &outcome.err).contains('\x1b'), "{words:?} is styled in a pipe");
    }
}

#[test]
fn help_man_pages_and_completions_cover_the_commands() {
    let node = Node::new();
    assert_has(&node.ok(&["node", "drain", "--help"]), &["Examples:", "  syncline node drain w1 --cancel"]);
    node.ok(&["man-pages", node.data().to_str().unwrap()]);
    let page = std::fs::read_to_string(node.data().join("syncline-worker.1")).unwrap();
    assert_has(&page, &["SYNCLINE_METRICS", r"syncline worker \-\-name w1"]);
    let script = node.file("completions", &node.ok(&["completions", "bash"]));
    let ask =
        "source $0; COMP_WORDS=(syncline status --w) COMP_CWORD=2; _syncline syncline --w status; echo $COMPREPLY";
    assert_eq!(printed(Command::new("bash").args(["-c", ask, &script])), "--watch\n");
}
