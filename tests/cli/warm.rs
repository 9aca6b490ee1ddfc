//! Standbys under `muster run`, with the machine's Python and a library that notes how it was imported.

use std::process::Command;

use crate::support::{Folder, Ran, job};

/// It is slow enough to be worth importing early.
const LIBRARY: &str = "
import os, time
time.sleep(0.1)
IS_EARLY = not hasattr(__import__('__main__'), 'has_begun')
SETTING = os.environ.get('SETTING')
VERSION = 1
";

/// The first start trains until the status says what the next will be, does `BETWEEN`, and fails.
const SCRIPT: &str = r#"
has_begun = True
import os, sys
with open("runs", "a") as runs:
    runs.write(os.environ["MUSTER_RESTARTS"])
BEFORE
import library
import glob, time

def standby_waits():
    for folder in glob.glob("/proc/[0-9]*"):
        try:
            with open(folder + "/stat") as stat, open(folder + "/wchan") as wait:
                is_sibling = stat.read().rsplit(")")[-1].split()[1] == str(os.getppid())
                # A shim of pyenv's waits on a pipe too.
                if is_sibling and os.path.samefile(folder + "/exe", "/proc/self/exe") and "pipe" in wait.read():
                    return True
        except OSError:
            pass

if os.environ["MUSTER_RESTARTS"] == "0":
    for step in range(1, STEPS):
        print(f"step {step} loss 1")
        time.sleep(0.05)
        if standby_waits():
            break
    BETWEEN
    sys.exit(1)
print("result", library.IS_EARLY, library.SETTING, library.VERSION, sys.argv[1:], repr(sys.stdin.read()))
print("checkpoint", os.environ.get("MUSTER_CHECKPOINT"))
print("variables", [name for name in os.environ if name in ("MUSTER_STANDBY", "MUSTER_IMPORTS")])
"#;

#[derive(Default)]
struct Case<'a> {
    before: &'a str,
    between: &'a str,
    in_library: &'a str,
    spec: &'a str,
    /// Otherwise the first start gives up waiting for one after a few seconds.
    has_standby: bool,
}

fn site_packages(folder: &Folder) -> String {
    let mut python = Command::new("python3");
    python
        .args(["-c", "import site; print(site.getusersitepackages(), end='')"])
        .env("HOME", folder.0.path());
    String::from_utf8(python.output().unwrap().stdout).unwrap()
}

impl Case<'_> {
    fn folder(&self) -> Folder {
        let folder = Folder::with(job(&format!("command: [python3, train.py]\n{}", self.spec)));
        folder.write(
            &format!("{}/library.py", site_packages(&folder)),
            format!("{LIBRARY}{}", self.in_library),
        );
        let script = SCRIPT.replace("BEFORE", self.before).replace("BETWEEN", self.between);
        folder.write("train.py", script.replace("STEPS", if self.has_standby { "2400" } else { "70" }));
        folder
    }

    /// What the second start printed.
    fn result_in(folder: &Folder) -> (String, Ran) {
        let ran = folder.muster("run -f job.yaml");
        assert_eq!((ran.code, &*folder.read("runs")), (Some(0), "01"), "{}{}", ran.out, ran.err);
        assert!(ran.out.contains("variables []"), "{}", ran.out);
        (ran.out.lines().find_map(|line| Some(line.split_once("result ")?.1)).unwrap().into(), ran)
    }

    fn result(&self) -> String {
        Self::result_in(&self.folder()).0
    }
}

#[test]
fn a_restart_finds_its_libraries_imported_and_has_its_own_arguments_and_variables() {
    let case = Case {
        between: "open('step-7', 'w')",
        spec: "checkpoints: {pattern: step-*, resumeArgs: [--resume]}",
        has_standby: true,
        ..Case::default()
    };
    let (result, ran) = Case::result_in(&case.folder());
    assert_eq!(result, "True None 1 ['--resume'] ''");
    assert!(ran.out.contains("checkpoint step-7"), "{}", ran.out);
}

#[test]
fn an_import_that_the_script_may_have_affected_is_left_to_it() {
    let cases = [
        ("os.environ['SETTING'] = 'on'", "", "False on 1 [] ''"),
        ("if os.path.getsize('runs') > 1: os.environ['SETTING'] = 'again'", "", "False again 1 [] ''"),
        ("import time; time.sleep(0.02)", "VERSION = open('runs').read()", "False None 01 [] ''"),
        ("from json import loads", "import json; json.loads = json.dumps", "False None 1 [] ''"),
        ("sys.path.append('/nowhere')", "", "False None 1 [] ''"),
        ("sys.modules['alias'] = os", "", "False None 1 [] ''"),
        (
            "import json; json.loads = lambda text: 2",
            "from json import loads; VERSION = loads('3')",
            "False None 2 [] ''",
        ),
        ("import random; random.seed(0)", "import random; random.random()", "False None 1 [] ''"),
    ];
    assert_results(&cases);
}

#[test]
fn a_library_that_opens_a_device_or_a_socket_or_runs_other_code_is_not_imported_early() {
    let cold = "False None 1 [] ''";
    assert_results(&[
        ("", "device = open('/dev/full')", cold),
        ("", "import socket; own = socket.socket()", cold),
        ("", "import subprocess; child = subprocess.Popen(['sleep', '600'])", cold),
        ("open('plugin.py', 'w').close()", "import plugin", cold),
    ]);
}

/// Each case has the script's line before its import, the library's last line, and the result. They mostly wait.
fn assert_results(cases: &[(&str, &str, &str)]) {
    std::thread::scope(|threads| {
        for &(before, in_library, expected) in cases {
            threads.spawn(move || {
                assert_eq!(
                    Case { before, in_library, ..Case::default() }.result(),
                    expected,
                    "{before}{in_library}"
                )
            });
        }
    });
}

#[test]
fn a_library_that_has_changed_or_is_now_shadowed_makes_the_start_cold() {
    for (between, why) in [
        ("open(library.__file__, 'a').write('VERSION = 2')", "has changed on disk"),
        (
            "open('library.py', 'w').write(open(library.__file__).read() + 'VERSION = 2')",
            "the name of a library",
        ),
    ] {
        let (result, ran) = Case::result_in(&Case { between, has_standby: true, ..Case::default() }.folder());
        assert_eq!(result, "False None 2 [] ''");
        assert!(ran.err.contains(why), "{}", ran.err);
    }
}

#[test]
fn a_change_to_a_file_that_a_library_has_read_makes_the_start_cold() {
    let (between, in_library) = ("open('config', 'w').write('new')", "VERSION = open('config').read()");
    let folder = Case { between, in_library, has_standby: true, ..Case::default() }.folder();
    folder.write("config", "old");
    let config = std::fs::File::open(folder.0.path().join("config")).unwrap();
    config.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(Case::result_in(&folder).0, "False None new [] ''");
}

#[test]
fn an_edit_to_the_script_makes_the_start_cold() {
    let between = r#"text = open('train.py').read(); open('train.py', 'w').write("import os; os.environ['SETTING'] = 'new'" + text)"#;
    assert_eq!(Case { between, has_standby: true, ..Case::default() }.result(), "False new 1 [] ''");
}

#[test]
fn the_scripts_own_sitecustomize_runs_once_in_each_start() {
    let folder =
        Case { spec: "env: [{name: PYTHONPATH, value: own}]", has_standby: true, ..Case::default() }.folder();
    folder.write("own/sitecustomize.py", "import os; print('customized', os.environ.get('MUSTER_RESTARTS'))");
    let (result, ran) = Case::result_in(&folder);
    assert_eq!(result, "True None 1 [] ''");
    assert_eq!(
        Vec::from_iter(ran.out.lines().filter_map(|line| Some(line.split_once("customized ")?.1))),
        ["0", "1"]
    );
}

#[test]
fn with_both_settings_off_none_of_musters_code_is_in_the_rank() {
    let spec = "checkpoints: {auto: false}\nfailurePolicy: {warmRestart: false}";
    let before = "assert '_muster' not in sys.modules and 'PYTHONPATH' not in os.environ";
    assert_eq!(Case { before, spec, ..Case::default() }.result(), "False None 1 [] ''");
}
