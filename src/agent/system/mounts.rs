//! Tells the pod's own storage from the volumes that other pods may use too.

use std::path::{Path, PathBuf};

use procfs_core::process::MountInfo;

use crate::agent::pod::Settings;
use crate::process;

/// Each mount point, and whether only this pod can reach it. A later mount hides an earlier one at the same point.
pub struct Mounts(Vec<(PathBuf, bool)>);

impl Mounts {
    /// Outside a pod, there are no other pods.
    pub fn read(settings: &Settings) -> Self {
        if !settings.in_pod() {
            return Self(vec![("/".into(), true)]);
        }
        Self::parse(&process::read("self", "mountinfo"))
    }

    pub(super) fn parse(mountinfo: &str) -> Self {
        let mount = |line: &str| {
            let MountInfo { root, mount_point, fs_type, .. } = MountInfo::from_line(line).ok()?;
            let point = mount_point.to_string_lossy().replace("\\040", " ");
            // An emptyDir in memory is a whole tmpfs. So is the node's own /dev/shm, which some pods mount.
            let is_in_memory = fs_type == "tmpfs" && root == "/" && point != "/dev/shm";
            let is_own = point == "/" || root.contains("/kubernetes.io~empty-dir/") || is_in_memory;
            Some((point.into(), is_own))
        };
        Self(mountinfo.lines().filter_map(mount).collect())
    }

    pub(super) fn points(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.iter().map(|(point, _)| point)
    }

    /// The same, with only the container's own files counting as its own.
    pub fn only_root(self) -> Self {
        Self(self.0.into_iter().map(|(point, _)| (point.clone(), point == Path::new("/"))).collect())
    }

    /// Whether a path with no links in it is in the container's own files or in an `emptyDir`.
    pub fn is_own(&self, path: &Path) -> bool {
        let above = self.0.iter().filter(|(point, _)| path.starts_with(point));
        above.max_by_key(|(point, _)| point.as_os_str().len()).is_some_and(|(_, is_own)| *is_own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_containers_files_and_empty_dirs_are_the_pods_own() {
        let mounts = Mounts::parse(
            r"1 0 0:50 / / rw - overlay overlay rw
2 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/a /scratch rw - ext4 /dev/sda1 rw
3 1 0:51 / /memory rw shared:4 - tmpfs tmpfs rw
4 1 0:52 / /root/.cache rw - nfs4 server:/cache rw
5 2 8:1 /mnt/data /scratch/node\040data rw - ext4 /dev/sda1 rw
6 1 0:53 / /dev/shm rw - tmpfs tmpfs rw
7 1 0:54 /cache /run/cache rw - tmpfs tmpfs rw",
        );
        for own in ["/tmp/lock", "/scratch/a/lock", "/memory/lock", "/root/.cache2/lock"] {
            assert!(mounts.is_own(Path::new(own)), "{own}");
        }
        for other in
            ["/root/.cache/lock", "/scratch/node data/lock", "/dev/shm/lock", "/run/cache/lock", "pipe:[1]"]
        {
            assert!(!mounts.is_own(Path::new(other)), "{other}");
        }
    }
}
