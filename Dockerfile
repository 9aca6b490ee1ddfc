# The operator and the agent, from source, for linux/amd64 and linux/arm64.
ARG RUST_IMAGE=rust:1.95-bookworm

# The compiler runs on the builder's own architecture, so the other one needs no emulator.
FROM --platform=$BUILDPLATFORM $RUST_IMAGE AS build
ARG BUILDARCH
ARG TARGETARCH
ARG PROFILE=release
RUN [ "$TARGETARCH" = "$BUILDARCH" ] || \
    { apt-get update && apt-get install --yes --no-install-recommends "crossbuild-essential-$TARGETARCH"; }
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
# The binaries are static, since the agent runs in any training image.
# Packed relocations save each agent 0.35 MB of memory. The linker for arm64 does not have them.
RUN case "$TARGETARCH" in \
      amd64) cpu=x86_64 packing='-C link-arg=-Wl,-z,pack-relative-relocs' ;; \
      arm64) cpu=aarch64 packing= ;; \
      *) echo "muster builds for linux/amd64 and linux/arm64, not for '$TARGETARCH'" >&2; exit 1 ;; \
    esac && \
    target=$cpu-unknown-linux-gnu && \
    rustup target add "$target" && \
    RUSTFLAGS="-C target-feature=+crt-static $packing" cargo install --locked --path . --root /built \
      --profile "$PROFILE" --target "$target" --config "target.$target.linker='$cpu-linux-gnu-gcc'"

FROM scratch
COPY --from=build /built/bin/muster /built/bin/muster-agent /
USER 65532:65532
ENTRYPOINT ["/muster"]
