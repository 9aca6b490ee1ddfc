# Each target does its own set-up. Those that start a cluster need root: see docs/testing.md.
export CARGO ?= cargo

.PHONY: demo test test-cluster test-disruptive test-frameworks test-cgroup-v2 test-gpu lint bench image manifest

demo:
	e2e/demo

# These lose nodes or replace the operator, so they run one at a time, and mostly wait.
DISRUPTIVE = operator:: replacing:: upgrading::

# BESIDE names a target to run at the same time as the cluster tests.
test test-cluster test-disruptive test-frameworks: export MUSTER_CLUSTER ?= test
test:
	$(CARGO) test
	$(MAKE) --jobs 2 --output-sync test-cluster $(BESIDE)

test-cluster:
	e2e/test cluster $(addprefix --skip ,$(DISRUPTIVE))

test-disruptive:
	MUSTER_CLUSTER=$(MUSTER_CLUSTER)2 e2e/test cluster $(DISRUPTIVE)
	MUSTER_CLUSTER=$(MUSTER_CLUSTER)6 MUSTER_CLUSTER_IP_FAMILY=ipv6 e2e/test cluster every_address meets_without

test-frameworks:
	e2e/test frameworks

test-cgroup-v2:
	e2e/test-cgroup-v2

test-gpu:
	$(CARGO) test --test gpu -- --test-threads 4

lint:
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets --all-features -- -D warnings
	$(CARGO) clippy --test cluster --test frameworks --test gpu --all-features -- -D warnings
	e2e/lint

bench: export MUSTER_CLUSTER ?= bench
bench: export MUSTER_IMAGE_ARCHIVE = dist/muster-image.tar
bench:
	e2e/image pack
	e2e/environments install torch libraries optuna
	$(CARGO) bench --bench bench --no-run
	e2e/cluster with sh -c 'e2e/deploy && e2e/cluster exec $(CARGO) bench --offline --bench bench -- $(SECTIONS)'

image:
	e2e/image build

manifest:
	e2e/manifest >deploy/muster.yaml
