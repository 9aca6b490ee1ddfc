# Each target does its own set-up. Those that start a cluster need root: see docs/testing.md.
export CARGO ?= cargo

.PHONY: demo test test-frameworks lint bench image manifest

demo:
	e2e/demo

test test-frameworks: export MUSTER_CLUSTER ?= test
test:
	$(CARGO) test
	e2e/test cluster

test-frameworks:
	e2e/test frameworks

lint:
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets --all-features -- -D warnings
	$(CARGO) clippy --test cluster --test frameworks --all-features -- -D warnings
	e2e/lint

bench: export MUSTER_CLUSTER ?= bench
bench: export MUSTER_IMAGE_ARCHIVE = dist/muster-image.tar
bench: image
	e2e/cluster with sh -c 'e2e/deploy && $(CARGO) bench --bench bench'

image:
	e2e/image build

manifest:
	e2e/manifest >deploy/muster.yaml
