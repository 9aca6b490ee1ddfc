//! Reads a Python process's stack from its memory, without stopping it.

use std::time::Duration;

use anyhow::{Context, Result};
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};
use rustix::process::Pid;

use crate::agent::python;
use crate::process;
use crate::protocol::{Frame, Stack};

const MAX_FRAMES: usize = 100;
const MAX_NAME: usize = 160;
/// A rank that polls spends most of its time at one line, which several samples find.
const SAMPLES: usize = 3;
const SAMPLE_GAP: Duration = Duration::from_millis(10);

pub fn is_python(pid: Pid) -> bool {
    let maps = process::read(pid, "maps");
    let mut files = maps.lines().filter_map(|line| Some(line.rsplit_once('/')?.1));
    files.any(|file| file.starts_with("python") || file.starts_with("libpython"))
}

/// The main thread's frames, the innermost first, and every frame that was seen in any thread.
pub fn frames(pid: Pid) -> Result<(Vec<Frame>, Stack)> {
    let (blocking, full_filenames, collect_thread_names) = (LockingStrategy::NonBlocking, true, false);
    let config = Config { blocking, full_filenames, collect_thread_names, ..Config::default() };
    let mut spy = PythonSpy::retry_new(pid.as_raw_pid(), &config, 2)?;
    let folder = format!("{}/", process::link(pid, "cwd").unwrap_or_default().display());
    let (mut samples, mut all_threads) = (Vec::new(), Stack::default());
    for _ in 0..SAMPLES {
        // A process that runs can change a frame while it is being read.
        if let Ok(threads) = spy.get_stack_traces() {
            // Before 3.11 Python keeps no thread ids, and lists its oldest thread last.
            let main =
                threads.iter().find(|thread| thread.os_thread_id == u64::try_from(pid.as_raw_pid()).ok());
            let frames = threads.iter().flat_map(|thread| &thread.frames);
            all_threads.frames.extend(frames.map(|frame| convert(frame, &folder)));
            let frames = main.or(threads.last()).into_iter().flat_map(|thread| &thread.frames);
            samples.push(shortened(frames.map(|frame| convert(frame, &folder)).collect()));
        }
        std::thread::sleep(SAMPLE_GAP);
    }
    let likeliest =
        samples.iter().max_by_key(|sample| samples.iter().filter(|other| other == sample).count());
    Ok((likeliest.cloned().context("its stack keeps changing")?, all_threads))
}

/// Keeps the innermost frames, and the outermost one, which shows whether the program is exiting.
fn shortened(mut frames: Vec<Frame>) -> Vec<Frame> {
    if frames.len() > MAX_FRAMES {
        frames.drain(MAX_FRAMES - 1..frames.len() - 1);
    }
    frames
}

fn convert(frame: &py_spy::Frame, folder: &str) -> Frame {
    let imported = library_path(&frame.filename);
    let file = imported.or(frame.filename.strip_prefix(folder)).unwrap_or(&frame.filename);
    let end = |text: &str| {
        text[text.ceil_char_boundary(text.len().saturating_sub(MAX_NAME))..].replace(char::is_control, "?")
    };
    Frame {
        function: end(&frame.name),
        file: end(file),
        line: frame.line.try_into().unwrap_or(0),
        library: imported.is_some(),
    }
}

/// The path from where Python imports it, if the file is of the standard library or of an installed package.
fn library_path(file: &str) -> Option<&str> {
    if file.starts_with("<frozen ") {
        return Some(file);
    }
    let standard = || file.rsplit_once("/python3.").and_then(|(_, rest)| rest.split_once('/'));
    let installed = ["/site-packages/", "/dist-packages/"].iter().find_map(|folder| file.rsplit_once(folder));
    let own = || file.rsplit_once(python::FOLDER).and_then(|(_, rest)| rest.split_once('/'));
    let (_, path) = installed.or_else(standard).or_else(own)?;
    Some(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_told_from_the_users_files() {
        for (file, expected) in [
            ("/opt/conda/lib/python3.11/site-packages/torch/_tensor.py", Some("torch/_tensor.py")),
            ("/usr/local/lib/python3.10/dist-packages/tqdm/std.py", Some("tqdm/std.py")),
            ("/usr/lib64/python3.9/multiprocessing/queues.py", Some("multiprocessing/queues.py")),
            ("<frozen runpy>", Some("<frozen runpy>")),
            ("/muster/python/_muster/checkpoints.py", Some("_muster/checkpoints.py")),
            ("/workspace/python/train.py", None),
        ] {
            assert_eq!(library_path(file), expected);
        }
    }
}
