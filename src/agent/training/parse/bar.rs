//! The shapes of progress bars. Whether a bar counts training steps is for the reader to judge.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// `train:  12%|█▎   | 120/1000 [00:42<05:08,  2.86it/s, loss=0.57]`
    Tqdm,
    /// Lightning's: `Epoch 1/9 ━━━━ 3/8 0:00:02 • 0:00:00 3.72it/s train_loss: 0.014`
    Rich,
    /// `120/938 ━━━━ 12s 15ms/step - accuracy: 0.8123 - loss: 0.5432`
    Keras,
    /// `Epoch [3/10]: [19/20]  95%|█████████▌, loss=0.5 [00:42<00:01]`
    Ignite,
}

#[derive(Debug, PartialEq)]
pub struct Bar<'a> {
    pub style: Style,
    pub label: &'a str,
    /// Absent if it counts something that is no step, such as bytes.
    pub done: Option<u64>,
    pub total: Option<u64>,
    pub values: &'a str,
    /// What another writer has put on the same line.
    pub rest: &'a str,
}

impl<'a> Bar<'a> {
    pub fn find(line: &'a str) -> Option<Self> {
        tqdm(line).or_else(|| rich(line)).or_else(|| keras(line)).or_else(|| ignite(line))
    }
}

fn tqdm(line: &str) -> Option<Bar<'_>> {
    let mut brackets = line.match_indices(" [").map(|(at, _)| (&line[..at], &line[at + 2..]));
    let (head, tail) = brackets.find(|(head, tail)| {
        let clock =
            tail.split(['<', ',', ' ']).next().filter(|clock| tail[clock.len()..].starts_with(['<', ',']));
        let count = head.rsplit([' ', '|']).next().unwrap_or_default();
        clock.is_some_and(is_clock) && count.starts_with(|first: char| first.is_ascii_digit())
    })?;
    let (before, count) = head.rsplit_once([' ', '|']).unwrap_or(("", head));
    // The percentage is left out when there is no total.
    let label = before.split_once("%|").map(|(label, _)| label.trim_end_matches(char::is_numeric));
    let label = label.unwrap_or_else(|| before.split('|').next().unwrap_or_default());
    let (inside, rest) = tail.rsplit_once(']').filter(|(inside, _)| inside.contains('/'))?;
    let mut fields = inside.splitn(3, ',');
    let (rate, values) = (fields.nth(1)?, fields.next().unwrap_or_default());
    let counts_steps = ["it", "step", "batch", "epoch"].iter().any(|unit| rate.contains(unit));
    let (done, total) = fraction(count.trim_end_matches(char::is_alphabetic));
    Some(Bar { style: Style::Tqdm, label, done: if counts_steps { done } else { None }, total, values, rest })
}

fn rich(line: &str) -> Option<Bar<'_>> {
    let (head, tail) = line.split_once(" • ")?;
    let mut words = head.split_whitespace().rev();
    let (_, count) = (words.next().filter(|word| is_clock(word))?, words.next()?);
    let label = head[..head.rfind(count)?].split(['━', '╸', '╺']).next().unwrap_or_default();
    let (done, total) = fraction(count);
    Some(Bar { style: Style::Rich, label, done, total, values: tail.split_once("it/s")?.1, rest: "" })
}

fn keras(line: &str) -> Option<Bar<'_>> {
    let (count, tail) = line.trim_start().split_once(' ')?;
    let (done, total) = fraction(count);
    if done.is_none() || !count.contains('/') {
        return None;
    }
    let (_, values) = tail.split_once("/step").or_else(|| tail.split_once(" - ETA:"))?;
    Some(Bar { style: Style::Keras, label: "", done, total, values, rest: "" })
}

fn ignite(line: &str) -> Option<Bar<'_>> {
    let (head, tail) = line.split_once("%|")?;
    let (label, count) = head.rsplit_once(']')?.0.rsplit_once('[')?;
    let ((done, total), (drawn, times)) = (fraction(count), tail.split_once(" [")?);
    let (values, rest) = (drawn.split_once(',').unwrap_or_default().1, times.split_once(']')?.1);
    Some(Bar { style: Style::Ignite, label, done, total, values, rest })
}

fn is_clock(text: &str) -> bool {
    text.contains(':') && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b':')
}

fn fraction(text: &str) -> (Option<u64>, Option<u64>) {
    let (done, total) = text.split_once('/').unwrap_or((text, ""));
    (done.parse().ok(), total.parse().ok())
}
