//! All that muster knows of the frameworks' code and messages, to tell what a rank is doing.
//!
//! It is not in the agent, because the command line also says which ranks wait for their peers.

use self::Landmark::*;

/// What a frame shows of its thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Landmark {
    /// If it is the innermost frame, the rank waits for its peers.
    Collective,
    /// Within such code, it needs no peer after all.
    NoPeer,
    /// Within such code, it may also be computing.
    Computes,
    /// If it is the outermost frame, the program has not begun to exit.
    EntryPoint,
    WaitsForChild,
    WaitsForLoader,
    LoadsBatch,
    /// The process is a loader's worker, or what Python starts beside the processes that it spawns.
    Helper,
    /// What a child process has outside this frame it has inherited, or is `multiprocessing`'s own.
    ChildStart,
    /// A signal handler that only tells the other ranks of the signal.
    BroadcastsSignal,
    /// An HTTP request, which may be the upload of a checkpoint.
    Request,
    /// It redraws a progress bar ten times a second, whether or not the training moves.
    Animation,
    /// In the main thread: it waits for a server, or for a lock that another job may hold.
    WaitsForOutside,
    /// It waits for a pool of threads or processes.
    WaitsForPool,
    /// It waits for another thread to finish its work.
    WaitsForThread,
    /// The program is over, and Python waits for its threads or children.
    WaitsAtExit,
    /// It leaves its process group.
    Teardown,
    /// A launcher's own ranks have all exited 0, and it waits for the other launchers.
    ExitBarrier,
    Debugger,
}

/// Each with the start of a file's path, or after `*` its end, and the end of a function's name.
/// From Python 3.11 on, a method's name begins with its class's.
const LANDMARKS: &[(Landmark, &str, &str)] = &[
    // Python. A module's own code runs while it is being imported.
    (EntryPoint, "", "<module>"),
    (EntryPoint, "", "_run_module_as_main"),
    (NoPeer, "", "<module>"),
    (WaitsForChild, "subprocess.py", ""),
    (WaitsForChild, "multiprocessing/popen_fork.py", ""),
    (WaitsForChild, "concurrent/futures/process.py", "_chain_from_iterable_of_lists"),
    (Helper, "multiprocessing/resource_tracker.py", ""),
    (ChildStart, "multiprocessing/process.py", "_bootstrap"),
    (Request, "http/client.py", ""),
    (Request, "httpcore/", ""),
    (WaitsForPool, "multiprocessing/", ""),
    (WaitsForPool, "concurrent/futures/", ""),
    (WaitsForThread, "concurrent/futures/", ""),
    (WaitsForThread, "threading.py", "join"),
    (WaitsForThread, "threading.py", "_shutdown"),
    (WaitsForThread, "queue.py", ""),
    (WaitsAtExit, "threading.py", "_shutdown"),
    (WaitsAtExit, "multiprocessing/util.py", "_exit_function"),
    (WaitsForOutside, "socket.py", ""),
    (WaitsForOutside, "ssl.py", ""),
    (WaitsForOutside, "filelock/", ""),
    (WaitsForOutside, "fsspec/", ""),
    (WaitsForOutside, "grpc/", ""),
    (WaitsForOutside, "huggingface_hub/", ""),
    (WaitsForOutside, "ray/", ""),
    (Debugger, "bdb.py", ""),
    (Debugger, "pdb.py", ""),
    (Debugger, "code.py", "interact"),
    (Debugger, "IPython/", ""),
    (Debugger, "debugpy/", ""),
    (Debugger, "pudb/", ""),
    (Debugger, "pydevd", ""),
    // PyTorch. DDP's gradients are summed within `backward`, and a checkpoint waits for storage.
    (Collective, "torch/distributed/", ""),
    (Collective, "torch/nn/parallel/", ""),
    (Collective, "torch/autograd/", ""),
    (Collective, "torch/cuda/", ""),
    (Computes, "torch/autograd/", ""),
    (Computes, "torch/nn/parallel/", ""),
    (NoPeer, "torch/distributed/checkpoint/", ""),
    (NoPeer, "torch/cuda/", "_lazy_init"),
    (NoPeer, "", "set_device"),
    (NoPeer, "", "is_available"),
    (NoPeer, "", "device_count"),
    (WaitsForChild, "torch/multiprocessing/spawn.py", "join"),
    (WaitsForChild, "torch/distributed/elastic/agent/server/api.py", ""),
    (ExitBarrier, "torch/distributed/elastic/agent/server/api.py", "_exit_barrier"),
    (Teardown, "torch/distributed/", "destroy_process_group"),
    (WaitsForLoader, "torch/utils/data/dataloader.py", "_try_get_data"),
    (LoadsBatch, "torch/utils/data/_utils/fetch.py", ""),
    (Helper, "torch/utils/data/_utils/worker.py", ""),
    // DeepSpeed, Horovod, JAX, Lightning and Rich.
    (Collective, "deepspeed/comm/", ""),
    (WaitsForChild, "deepspeed/launcher/launch.py", ""),
    (Collective, "horovod/", ""),
    (Collective, "jax/experimental/multihost_utils", ""),
    (BroadcastsSignal, "*/signal_connector.py", ""),
    (Animation, "rich/live.py", ""),
];

/// What a rank writes when it has waited too long for its peers.
pub const TIMEOUT_NOTICES: [&str; 10] = [
    // In a collective of Gloo or NCCL.
    "ms for recv operation",
    "ms for send operation",
    "collective operation timeout",
    "monitoredBarrier in ",
    // At PyTorch's store, where the ranks meet and make their groups.
    "wait timeout after ",
    "Error: Socket Timeout",
    "seconds waiting for clients",
    "client socket has timed out",
    "in store based barrier on rank",
    // At torchrun's rendezvous.
    "RendezvousTimeoutError",
];

impl Landmark {
    pub(super) fn is_at(self, file: &str, function: &str) -> bool {
        let is_in =
            |path: &str| path.strip_prefix('*').map_or(file.starts_with(path), |end| file.ends_with(end));
        LANDMARKS
            .iter()
            .any(|(landmark, path, name)| *landmark == self && is_in(path) && function.ends_with(name))
    }
}
