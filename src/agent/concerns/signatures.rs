//! The texts by which muster knows an error.

use crate::protocol::Signature::{self, *};

/// Faults outside the program, the gravest first. One anywhere in the last lines outweighs the error that it led to.
pub const OUTSIDE_FAULTS: &[(Signature, &[&str])] = &[
    (
        BrokenDevice,
        &[
            "uncorrectable ECC error encountered",
            "CUDA_ERROR_ECC_UNCORRECTABLE",
            "uncorrectable NVLink error",
            "CUDA_ERROR_NVLINK_UNCORRECTABLE",
            "fallen off the bus",
            "GPU is lost",
            "UCE ERROR",
            "HBM MULTI BIT ECC ERROR",
        ],
    ),
    (
        UnusableDevice,
        &[
            "busy or unavailable",
            "no CUDA-capable device is detected",
            "No CUDA GPUs are available",
            "CUDA unknown error",
            "system not yet initialized",
            "unspecified launch failure",
        ],
    ),
    (NoSpace, &["No space left on device", "Disk quota exceeded", "unexpected pos "]),
    (
        Network,
        &[
            "Got completion from peer",
            "Got completion with error",
            "IBV_WC_RETRY_EXC_ERR",
            "async fatal event",
            "Transport retry count exceeded",
            "Temporary failure in name resolution",
            "Name or service not known",
            "No route to host",
            "Network is unreachable",
            "Connection timed out",
            "Getting socket times out",
            "Notify register times out",
            // A file system on the network fails an import with these.
            "Stale file handle",
            "Input/output error",
            "Transport endpoint is not connected",
            "cannot read file data",
        ],
    ),
];

/// What a rank says when another has gone.
pub const CONSEQUENCES: &[&str] = &[
    "Connection closed by peer",
    "Connection reset by peer",
    "Connection was likely closed",
    "remote process exited or there was a network error",
    "another task died",
];

/// Faults of the program. They count only in the error that ended it, since a program may print one and go on.
pub const PROGRAM_FAULTS: &[(Signature, &[&str])] = &[
    (IllegalAccess, &["an illegal memory access"]),
    (DeviceAssert, &["device-side assert triggered"]),
    (
        DeviceMemory,
        &[
            "CUDA out of memory",
            "HIP out of memory",
            "NPU out of memory",
            "CUDA error: out of memory",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "OOM when allocating tensor",
            // A cloud's API that limits its rate says RESOURCE_EXHAUSTED too.
            "RESOURCE_EXHAUSTED: Out of memory",
            "RESOURCE_EXHAUSTED: Error allocating",
            "RESOURCE_EXHAUSTED: Attempting to",
            "Ran out of memory in memory space",
        ],
    ),
];

/// The exceptions of a program that cannot start.
pub const STARTUP_EXCEPTIONS: &[&str] =
    &["SyntaxError", "IndentationError", "TabError", "ModuleNotFoundError", "ImportError"];

/// What Python and the parsers of arguments say instead of raising one.
pub const STARTUP_NOTICES: &[&str] = &[
    ": can't open file '",
    ": No module named ",
    ": Error while finding module specification",
    ": error: unrecognized arguments",
    ": error: the following arguments are required",
    ": error: argument ",
    ": error: ambiguous option",
    "Error: No such option",
    "Error: Missing option",
    "Error: Missing argument",
    "FATAL Flags parsing error",
    "are not used by the HfArgumentParser",
    "Could not override '",
];

/// What a shell says of a missing program or script, with the code that it then exits with.
pub const SHELL_NOTICES: &[(i32, &str)] =
    &[(127, "not found"), (127, ": No such file or directory"), (2, "sh: 0: cannot open ")];

/// Lines that only warn, advise or list native frames.
pub const NOISE: &[&str] = &["Warning", "WARNING", "CUDA_LAUNCH_BLOCKING", "TORCH_USE_CUDA_DSA", "frame #"];

/// Where a launcher begins its own account of a rank's failure.
pub const EPILOGUES: &[&str] = &[
    "] failed (exitcode: ",
    "api:failed (exitcode: ",
    "] Killing subprocess ",
    "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    "Primary job  terminated normally",
    "detected that one or more processes exited",
];

/// Python prints this between an error and the one that was raised from it.
pub const DIRECT_CAUSE: &str = "The above exception was the direct cause";

pub const TRACEBACK: &str = "Traceback (most recent call last)";

/// Only a traceback that reaches the top of the main thread, or of an import, has one of these.
pub const TOP_FRAMES: [&str; 2] = [", in <module>", "HYDRA_FULL_ERROR=1"];
