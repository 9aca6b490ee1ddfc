# Publishes a tag such as v0.3.0. docs/releasing.md lists the variable and the secrets that it needs.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  REGISTRY: ${{ vars.REGISTRY }}
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check the settings and the tag
        run: |
          fail() { echo "::error::$1"; exit 1; }
          [ -n "$REGISTRY" ] || fail "set the repository variable REGISTRY, as in registry.example.org/team"
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" Cargo.toml || fail "the version in Cargo.toml is not $version"
          for key in version appVersion; do
            grep -qxF "$key: $version" charts/muster/Chart.yaml || fail "the chart's $key is not $version"
          done
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --locked

  macos:
    needs: check
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target x86_64-apple-darwin
      - run: cargo build --locked --release --bin muster --target aarch64-apple-darwin --target x86_64-apple-darwin
      - name: Try the command line
        run: |
          muster=target/aarch64-apple-darwin/release/muster
          $muster validate -f examples/digits.yaml
          { $muster run -f examples/digits.yaml 2>&1 || true; } | grep 'needs Linux'
      - name: Pack it
        run: |
          mkdir dist
          tar -czf dist/muster-darwin-arm64.tar.gz LICENSE -C target/aarch64-apple-darwin/release muster
          tar -czf dist/muster-darwin-amd64.tar.gz LICENSE -C target/x86_64-apple-darwin/release muster
      - uses: actions/upload-artifact@v4
        with: {name: macos, path: dist, if-no-files-found: error}

  # One job, in which all is built before anything is pushed.
  publish:
    needs: macos
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with: {name: macos, path: dist}
      - uses: docker/setup-buildx-action@v3
      - uses: docker/setup-qemu-action@v3
        with: {platforms: arm64}
      - uses: azure/setup-helm@v4
      - name: Build the image, and take the Linux command line out of it
        run: |
          docker buildx build --platform linux/amd64,linux/arm64 --output type=local,dest=image .
          for architecture in amd64 arm64; do
            "image/linux_$architecture/muster" validate -f examples/digits.yaml
            "image/linux_$architecture/muster-agent" --version
            tar -czf "dist/muster-linux-$architecture.tar.gz" LICENSE -C "image/linux_$architecture" muster muster-agent
          done
      - name: Make the chart and the plain manifest name the published image
        run: |
          sed -i "s|^  repository: muster$|  repository: $REGISTRY/muster|" charts/muster/values.yaml
          helm package charts/muster --destination dist
          sed "s|\"muster:|\"$REGISTRY/muster:|" deploy/muster.yaml >dist/muster.yaml
          (cd dist && sha256sum muster* >SHA256SUMS)
      - name: Log in
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          version=${GITHUB_REF_NAME#v}
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$REGISTRY/muster:$version" --push .
          helm push "dist/muster-$version.tgz" "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
