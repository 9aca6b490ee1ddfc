//! Reads the end of a failed process's output for the error that ended it.

use super::signatures::*;
use crate::protocol::{Evidence, Signature, names_exception, without_rank};

/// What came earlier than this many lines before the end, the program has survived.
const LAST_LINES: usize = 40;
/// A program that cannot start says little after that.
const LAST_STARTUP_LINES: usize = 8;
/// Python's for an uncaught exception, and that of a usage error.
const STARTUP_EXIT_CODES: [i32; 2] = [1, 2];

/// `output` is plain text.
pub fn read_ending(output: &str, exit_code: i32) -> Evidence {
    let lines = output.lines().map(without_rank).take_while(|line| !has_any(line, EPILOGUES));
    // A traceback's frames and source lines are indented by two spaces or four.
    let is_quoted = |line: &str| line.starts_with("  File ") || line.starts_with("    ");
    let all = Vec::from_iter(lines.filter(|line| !is_quoted(line)));
    let lines = Vec::from_iter(all.iter().copied().filter(|line| !is_noise(line)));
    let lines = &lines[lines.len().saturating_sub(LAST_LINES)..];
    // A mere warning of such a fault, as from a pip that found no network, is enough to clear the program.
    let has_warning = find(OUTSIDE_FAULTS, &all[all.len().saturating_sub(LAST_LINES)..]).is_some();
    let last_error =
        of_last_error(lines, exit_code).filter(|(it, _)| !has_warning || *it == Signature::PeerGone);
    let known = find(OUTSIDE_FAULTS, lines).or(last_error);
    let error = known.map(|(_, line)| line).or(last_exception(lines).map(|at| lines[at]));
    let signature = known.map(|(signature, _)| signature);
    let node_at_fault = (signature == Some(Signature::PeerGone)).then_some(false);
    Evidence { error: error.map(|line| line.trim().into()), signature, node_at_fault, ..Evidence::default() }
        .bounded()
}

/// The output up to the line in which a launcher begins its own account of the failure.
pub fn without_epilogue(output: &str) -> &str {
    let first = EPILOGUES.iter().filter_map(|text| output.find(text)).min();
    let end = first.and_then(|at| Some(at + output[at..].find('\n')?));
    &output[..end.unwrap_or(output.len())]
}

fn of_last_error<'a>(lines: &[&'a str], exit_code: i32) -> Option<(Signature, &'a str)> {
    let error = &lines[start_of_last_error(lines)..];
    let is_startup = |line: &&str| {
        STARTUP_EXCEPTIONS.contains(&line.split(':').next().unwrap_or_default())
            || has_any(line, STARTUP_NOTICES)
    };
    // A program that has begun another traceback has survived what it said before.
    let is_chained = error.iter().any(|line| line.starts_with(DIRECT_CAUSE));
    let last_words =
        error.iter().copied().rev().take_while(|line| is_chained || !line.starts_with(TRACEBACK));
    let startup = last_words.take(LAST_STARTUP_LINES).find(is_startup);
    let is_shells =
        |line: &&str| SHELL_NOTICES.iter().any(|(code, text)| *code == exit_code && line.contains(text));
    let startup = startup
        .filter(|_| STARTUP_EXIT_CODES.contains(&exit_code))
        .or(lines.last().copied().filter(is_shells));
    // Under a launcher, one output has the error of the rank that broke and those of its peers.
    let consequence = error.iter().copied().find(|line| has_any(line, CONSEQUENCES));
    let consequence = consequence.filter(|_| last_exception(lines).is_none());
    find(PROGRAM_FAULTS, error)
        .or(startup.map(|line| (Signature::Startup, line)))
        .or(consequence.map(|line| (Signature::PeerGone, line)))
}

/// The last exception that says more than that a peer or a child has failed.
fn last_exception(lines: &[&str]) -> Option<usize> {
    lines.iter().rposition(|line| {
        names_exception(line)
            && !has_any(line, CONSEQUENCES)
            && !line.starts_with("subprocess.CalledProcessError")
    })
}

/// Where the last exception is, or the one that it was raised from. With none, any line may be the error.
fn start_of_last_error(lines: &[&str]) -> usize {
    let Some(last) = last_exception(lines) else { return 0 };
    match last_exception(&lines[..last]) {
        Some(cause) if lines[cause..last].iter().any(|line| line.starts_with(DIRECT_CAUSE)) => {
            start_of_last_error(&lines[..last])
        }
        _ => last,
    }
}

fn find<'a>(table: &[(Signature, &[&str])], lines: &[&'a str]) -> Option<(Signature, &'a str)> {
    table
        .iter()
        .find_map(|(signature, texts)| Some((*signature, *lines.iter().find(|line| has_any(line, texts))?)))
}

fn is_noise(line: &str) -> bool {
    line.trim().is_empty() || (has_any(line, NOISE) && !names_exception(line))
}

fn has_any(line: &str, texts: &[&str]) -> bool {
    texts.iter().any(|text| line.contains(text))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::protocol::Signature::*;

    /// The table was tuned on the first file alone.
    const TUNING: &str = include_str!("fixtures/tuning.yaml");
    const HELD_OUT: &str = include_str!("fixtures/held-out.yaml");

    #[derive(Deserialize)]
    struct Ending {
        name: String,
        cause: String,
        lines: String,
    }

    /// Each ending with the label that its signature stands for.
    fn judged(yaml: &str) -> Vec<(Ending, &'static str)> {
        let label = |ending: &Ending| match read_ending(&ending.lines, 1).signature {
            Some(Startup) => "startup",
            Some(DeviceMemory | DeviceAssert) => "program",
            Some(IllegalAccess) => "illegal-access",
            Some(BrokenDevice) => "hardware",
            Some(UnusableDevice) => "node",
            Some(NoSpace) => "disk",
            Some(Network | PeerGone) => "network",
            Some(Unknown) | None => "unknown",
        };
        let endings: Vec<Ending> = serde_saphyr::from_str(yaml).unwrap();
        endings
            .into_iter()
            .map(|ending| (label(&ending), ending))
            .map(|(label, ending)| (ending, label))
            .collect()
    }

    fn is_wrong((ending, label): &&(Ending, &str)) -> bool {
        *label != ending.cause && *label != "unknown"
    }

    #[test]
    fn the_tuning_endings_get_the_right_kind_or_none_and_most_get_one() {
        let judged = judged(TUNING);
        assert_eq!(Vec::from_iter(judged.iter().filter(is_wrong).map(|(it, _)| &it.name)), [""; 0]);
        let missed =
            Vec::from_iter(judged.iter().filter(|(it, label)| it.cause != *label).map(|(it, _)| &it.name));
        assert!(missed.len() * 10 <= judged.len(), "{missed:?}");
    }

    #[test]
    fn nine_in_ten_held_out_endings_get_the_right_kind_or_none_and_no_outside_fault_can_fail_a_job() {
        let judged = judged(HELD_OUT);
        let (wrong, right) =
            (judged.iter().filter(is_wrong).count(), judged.iter().filter(|(it, label)| it.cause == *label));
        println!("of {}, {} are right and {wrong} are wrong", judged.len(), right.count());
        assert!(wrong * 10 <= judged.len());
        for (ending, label) in
            judged.iter().filter(|(it, _)| ["hardware", "node", "network"].contains(&&*it.cause))
        {
            assert!(!["startup", "program", "illegal-access"].contains(label), "{}", ending.name);
        }
    }

    #[test]
    fn an_import_error_counts_only_if_it_ended_the_program() {
        let error = "Traceback (most recent call last):\n  File \"a.py\", line 1, in <module>\nImportError: no apex\n";
        let signature = |after: &str, code| read_ending(&format!("{error}{after}"), code).signature;
        assert_eq!(signature("", 1), Some(Startup));
        assert_eq!(signature("", 139), None);
        assert_eq!(signature("KeyError: 'lr'", 1), None);
        assert_eq!(signature(&"loading\n".repeat(LAST_STARTUP_LINES), 1), None);
    }

    #[test]
    fn a_warning_of_no_network_or_a_later_traceback_clears_the_program() {
        for output in [
            "WARNING: Retrying after Temporary failure in name resolution\nModuleNotFoundError: No module named 'trl'",
            "Error caught was: No module named 'triton'\nTraceback (most recent call last):\nsocket.timeout: timed out",
        ] {
            assert_eq!(read_ending(output, 1).signature, None, "{output}");
        }
    }

    #[test]
    fn the_error_is_that_of_the_rank_that_broke_and_not_of_its_peer() {
        let (own, peer) =
            ("[rank1]: KeyError: 'lr'\n", "[rank0]: RuntimeError: Connection closed by peer [::1]:7\n");
        let both = read_ending(&format!("{own}{peer}"), 1);
        assert_eq!((both.error.as_deref(), both.signature), (Some("KeyError: 'lr'"), None));
        assert_eq!(read_ending(peer, 1).node_at_fault, Some(false));
    }
}
