//! Picks the odd rank out of a failed gang's stacks.

use std::cmp::Reverse;

use crate::protocol::{Doing, Group, Stacks, Suspect, Symptom};

impl Stacks {
    /// The odd rank, if at least half of the gang waits for it or has failed, or if most ranks are at one other place.
    pub fn suspect(&self, symptom: Symptom) -> Option<Suspect> {
        // A rank that was not read may be the stuck one, or one that waits.
        if self.groups.iter().any(|group| group.stack.classify() == Doing::Unread) {
            return None;
        }
        let is_victim = |group: &Group| match group.stack.classify() {
            Doing::WaitingForPeers => true,
            Doing::Exiting | Doing::Ended => symptom != Symptom::Hang,
            Doing::Working | Doing::Unread => false,
        };
        let beside_spinners = self
            .odd_rank(symptom, |group| is_victim(group) || group.spins())
            .filter(|suspect| suspect.blamed);
        let joined = self.by_spinning_line();
        let spinners = || joined.groups.iter().filter(|group| group.spins());
        // One busy rank may itself be the stuck one, but hardly several.
        if beside_spinners.is_some() && spinners().flat_map(|group| &group.ranks).count() > 1 {
            return beside_spinners;
        }
        let Some(suspect) = joined.odd_rank(symptom, is_victim) else {
            return beside_spinners.map(|suspect| Suspect { blamed: false, ..suspect });
        };
        // All of these may be waiting for a GPU or the network, and the odd one only at another line.
        let all_spin =
            spinners().count() > 1 && joined.groups.iter().all(|group| group.spins() || is_victim(group));
        Some(Suspect { blamed: suspect.blamed && !all_spin, ..suspect })
    }

    /// Joins groups that spin at one line. Rank 0 often comes there by another way, such as its progress bar's.
    fn by_spinning_line(&self) -> Self {
        let mut joined = Self::default();
        for group in &self.groups {
            let is_beside = |other: &&Group| {
                group.spins() && other.spins() && other.stack.frames.first() == group.stack.frames.first()
            };
            let largest = self.groups.iter().rfind(is_beside).unwrap_or(group);
            joined.add(Group { ranks: group.ranks.clone(), stack: largest.stack.clone() });
        }
        joined.sorted()
    }

    fn odd_rank(&self, symptom: Symptom, is_victim: impl Fn(&Group) -> bool) -> Option<Suspect> {
        let seen: usize = self.groups.iter().map(|group| group.ranks.len()).sum();
        let candidates = Vec::from_iter(self.groups.iter().filter(|group| !is_victim(group)));
        let ranks = Vec::from_iter(
            candidates.iter().flat_map(|group| group.ranks.iter().map(move |rank| (group, rank))),
        );
        let (odd, rank) =
            ranks.iter().min_by_key(|(group, rank)| (group.ranks.len(), Reverse(rank.silent_seconds)))?;
        let total = match (symptom, &ranks[..]) {
            // A launcher forgets the ranks that have exited. But several that remain may be all that it ever had.
            (Symptom::Timeout(planned) | Symptom::Crash(planned), [_]) => planned.max(seen),
            _ => seen,
        };
        let is_outnumbered = match symptom {
            Symptom::Hang | Symptom::Timeout(_) => ranks.len() * 2 <= total,
            Symptom::Crash(_) => ranks.len() * 2 < total,
        };
        let has_majority =
            candidates.iter().any(|group| group.stack != odd.stack && group.ranks.len() * 2 > total);
        let is_odd = is_outnumbered || has_majority;
        // Where most ranks are at one place and the others wait, that place explains the hang, as a lone rank's does.
        let is_only_place = candidates.len() == 1 && (ranks.len() < seen || total == 1);
        let is_crash = matches!(symptom, Symptom::Crash(_));
        (is_odd || (is_only_place && !is_crash)).then(|| {
            let blamed = is_odd && !is_crash;
            let company =
                if odd.ranks.len() > 1 { format!(", among {}", odd.members()) } else { String::new() };
            let (location, stack) = (odd.stack.location() + &company, odd.stack.outline());
            Suspect { rank: rank.rank, replica: rank.replica, incarnation: 0, blamed, location, stack }
                .bounded()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Frame, ProcessState, RankState, Stack};

    /// A gang from a letter for each rank: `w` waits in a collective, `x` has exited, `e` is exiting, and any other
    /// is in a function of that name. A capital spins there instead of sleeping. `P` spins at the line of `A`, by way
    /// of a progress bar. `Z` is where `A` is, but was read asleep, `s` is saving a checkpoint, and `d` is opening
    /// its device.
    fn gang(letters: &str) -> Stacks {
        let frame = |function: &str, file: &str| Frame {
            function: function.into(),
            file: file.into(),
            line: 1,
            library: file != "train.py",
        };
        let mut stacks = Stacks::default();
        for (rank, letter) in (0..).zip(letters.chars()) {
            let main = frame("<module>", "train.py");
            let state =
                if matches!(letter, 'A'..='Y') { ProcessState::Running } else { ProcessState::Sleeping };
            let frames = match letter {
                'P' => vec![frame("A", "train.py"), frame("draw", "bar.py"), main],
                'Z' => vec![frame("A", "train.py"), main],
                's' => vec![frame("write", "torch/distributed/checkpoint/filesystem.py"), main],
                'A'..='Y' => vec![frame(&letter.to_string(), "train.py"), main],
                'w' => vec![frame("all_reduce", "torch/distributed/distributed_c10d.py"), main],
                'd' => vec![frame("set_device", "torch/cuda/__init__.py"), main],
                'e' => vec![frame("_shutdown", "threading.py")],
                _ => vec![frame("read", "socket.py"), frame(&letter.to_string(), "train.py"), main],
            };
            let stack = match letter {
                'x' => Stack::exited(1),
                '?' => Stack::unread(),
                _ => Stack { frames, ..Stack::default() },
            };
            let ranks = vec![RankState { rank: Some(rank), replica: rank, state, ..RankState::default() }];
            stacks.add(Group { ranks, stack });
        }
        stacks.sorted()
    }

    #[test]
    fn a_rank_is_suspected_only_if_its_peers_agree() {
        use Symptom::{Crash, Hang, Timeout};
        for (letters, symptom, expected) in [
            ("wwaw", Hang, Some((2, true))),
            ("wa", Hang, Some((1, true))),
            ("waaw", Hang, Some((1, true))),
            ("aaab", Hang, Some((3, true))),
            ("wxww", Hang, Some((1, true))),
            ("a", Hang, Some((0, false))),
            ("wwww", Hang, None),
            ("aaaa", Hang, None),
            ("ab", Hang, None),
            ("aabc", Hang, None),
            ("waaa", Hang, Some((1, false))),
            ("xewa", Timeout(4), Some((3, true))),
            ("wxd", Timeout(3), Some((2, true))),
            ("a", Timeout(4), Some((0, true))),
            ("aaaa", Timeout(32), None),
            ("?wwx", Timeout(4), None),
            ("xwww", Timeout(4), None),
            ("xxax", Crash(4), Some((2, false))),
            ("xa", Crash(2), None),
            ("xaaa", Crash(4), None),
            ("PAbA", Hang, Some((2, true))),
            ("CAbA", Timeout(4), Some((2, true))),
            ("Ab", Hang, Some((1, false))),
            ("PAAZ", Hang, None),
            ("PAbZ", Hang, Some((2, true))),
            ("xAABAA", Timeout(6), Some((3, false))),
            ("wwsw", Hang, Some((2, true))),
            ("PABA", Hang, Some((2, false))),
            ("PAAA", Hang, None),
            ("PAAA", Timeout(4), None),
            ("PAxAAA", Crash(6), None),
            ("wwBw", Hang, Some((2, true))),
            ("aaaB", Hang, Some((3, true))),
            ("A", Hang, Some((0, false))),
        ] {
            let suspect = gang(letters).suspect(symptom).map(|it| (it.rank.unwrap(), it.blamed));
            assert_eq!(suspect, expected, "{letters} {symptom:?}");
        }
    }

    #[test]
    fn a_suspect_is_placed_in_the_users_code() {
        let suspect = gang("wwaw").suspect(Symptom::Hang).unwrap();
        assert_eq!(suspect.location, "in a (train.py:1)");
        assert_eq!(suspect.stack, "read (socket.py:1)\na (train.py:1)\n<module> (train.py:1)");
        let long = Suspect { stack: "é (train.py:1)\n".repeat(99), ..suspect }.bounded();
        assert!(long.stack.len() <= 640 && long.stack.ends_with(":1)"));
    }

    #[test]
    fn groups_are_few_and_the_smallest_comes_first() {
        let members = Vec::from_iter(gang("wwwawbbw").groups.iter().map(Group::members));
        assert_eq!(members, ["rank 3", "ranks 5-6", "ranks 0-2,4,7"]);
        let varied = gang(&String::from_iter('Ā'..'Ȁ'));
        assert_eq!((varied.groups.len(), varied.groups[64].ranks.len()), (65, 256 - 64));
    }
}
