#!/usr/bin/env python
"""Stands in for Graphcore's poprun: checks its flags, and starts the instances with the real mpirun."""

import argparse
import os
import sys


class Once(argparse.Action):
    def __call__(self, parser, namespace, value, flag=None):
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} is given twice")
        setattr(namespace, self.dest, value)


parser = argparse.ArgumentParser(prog="poprun", allow_abbrev=False)
for flag in ["--host", "--executable-cache-path", "--vipu-server-host", "--vipu-partition"]:
    parser.add_argument(flag, action=Once, required=True)
for flag in ["--num-instances", "--num-replicas", "--ipus-per-replica", "--vipu-server-port"]:
    parser.add_argument(flag, action=Once, required=True, type=int)
parser.add_argument("--update-partition", action=Once, choices=["yes", "no"])
parser.add_argument("program", nargs=argparse.REMAINDER)
args = parser.parse_args()

hosts = args.host.split(",")
if args.num_instances % len(hosts) or args.num_replicas % args.num_instances:
    sys.exit("poprun: the instances or the replicas do not spread evenly")
print(f"poprun has {args.num_replicas} replicas of {args.ipus_per_replica} IPUs")
print(f"poprun uses {args.vipu_partition} at {args.vipu_server_host}:{args.vipu_server_port}")
print(f"poprun updates it: {args.update_partition}")
print(f"poprun writes to {args.executable_cache_path}")

# One section of the mpirun line for each instance, each with variables of its own.
line = []
per_host, per_instance = args.num_instances // len(hosts), args.num_replicas // args.num_instances
for instance in range(args.num_instances):
    line += [":", "-np", "1", "--host", f"{hosts[instance // per_host]}:{per_host}", "-x", "PATH"]
    line += ["-x", f"POPDIST_REPLICA_INDEX_OFFSET={instance * per_instance}", *args.program]
os.execvp("mpirun", ["mpirun", *line[1:]])
