//! Prints each figure as its median, with the least and the most of its rounds.

pub fn median(rounds: &[f64]) -> f64 {
    let mut sorted = rounds.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

pub fn figure(name: &str, rounds: &[f64], unit: &str) {
    let [least, most] = [f64::min, f64::max].map(|pick| rounds.iter().copied().reduce(pick).unwrap());
    let spread = if rounds.len() > 1 {
        format!("({least:.2} to {most:.2}, {} rounds)", rounds.len())
    } else {
        String::new()
    };
    println!("{name:<72} {:>8.2} {unit:<4} {spread}", median(rounds));
}

pub fn ratio(name: &str, over: &[f64], under: &[f64]) {
    figure(&format!("  {name}"), &[median(over) / median(under)], "x");
}

/// The CPU time that a process has used.
pub fn cpu_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

/// A field of `/proc/PID/status` that is in kB, as MB.
pub fn megabytes(pid: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}
