//! Tells when a container did not start because its image is for another processor than its node's.

use crate::lifecycle::{Pod, Trainer};

/// Whose program the node could not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    /// The one that the admin installed, with the agent.
    Muster,
    Job,
}

/// How containerd, Docker and CRI-O say that an image has no variant for the node.
const NO_VARIANT: [&str; 3] = ["no match for platform", "no matching manifest", "no image found in"];

/// The image that the pod's node could not run or pull, and the runtime's words for that.
pub fn mismatch(pod: &Pod) -> Option<(Image, &str)> {
    match &pod.trainer {
        // A program that never started has written nothing, so the runtime's line is the only one.
        Trainer::Ended(exit) if exit.code != 0 && exit.message.trim().lines().count() == 1 => {
            let line = exit.message.trim();
            let is_agent = line.contains("/muster-agent") || line.ends_with("(in init container muster)");
            let image = if is_agent { Image::Muster } else { Image::Job };
            line.to_lowercase().contains("exec format error").then_some((image, line))
        }
        Trainer::Waiting(Some(why)) if NO_VARIANT.iter().any(|words| why.contains(words)) => {
            Some((if names_agent_image(pod, why) { Image::Muster } else { Image::Job }, why))
        }
        _ => None,
    }
}

/// Whether the kubelet's words about an image are about the agent's.
pub fn names_agent_image(pod: &Pod, why: &str) -> bool {
    pod.agent_image.as_ref().is_some_and(|image| why.contains(&format!("{image}\"")))
}
