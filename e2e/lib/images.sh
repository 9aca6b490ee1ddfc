# Builds the programs, packs folders as images with no container engine, and loads them on the nodes.

# shellcheck disable=SC2034 # Only the scripts that pack the operator use it.
OPERATOR_IMAGE_CONFIG='{"User": "65532:65532", "Entrypoint": ["/muster"]}'

# build_binaries PROFILE [FLAG...]: builds the present folder's two programs into dist/bin.
# Only the last step of each binary gets the flags, so that the dependencies are those of any other build.
build_binaries() {
  local binary
  for binary in muster muster-agent; do
    "${CARGO:-cargo}" rustc --profile "$1" --bin $binary -- -C target-feature=+crt-static -C strip=symbols "${@:2}"
    install -D "${CARGO_TARGET_DIR:-target}/${1/#dev/debug}/$binary" dist/bin/$binary
  done
  chmod 755 dist/bin
}

# pack_image FOLDER TAG ARCHIVE CONFIG: CONFIG is the JSON for the image's Env, Cmd, User and so on.
pack_image() {
  local work digest architecture
  architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
  work=$(mktemp -d)
  tar --directory "$1" --create --file "$work/layer.tar" --sort name --mtime @0 --owner 0 --group 0 --numeric-owner .
  digest=$(openssl dgst -sha256 -r "$work/layer.tar")
  jq -n --argjson config "$4" --arg layer "sha256:${digest%% *}" --arg architecture "$architecture" \
    '{$architecture, os: "linux", $config, rootfs: {type: "layers", diff_ids: [$layer]}}' >"$work/config.json"
  jq -n --arg tag "$2" '[{Config: "config.json", RepoTags: [$tag], Layers: ["layer.tar"]}]' >"$work/manifest.json"
  tar --directory "$work" --create --file "$3" manifest.json config.json layer.tar
  rm -r "$work"
}

pack_test_images() {
  local images=$STATE/images
  rm -rf "$images"
  mkdir -p "$images"/{static,base}
  cp /bin/busybox "$images/static"
  pack_image "$images/static" e2e/static:1 "$images/static.tar" '{"Cmd": ["/busybox", "sleep", "2147483647"]}'
  fill_base_image "$images/base"
  pack_image "$images/base" e2e/base:1 "$images/base.tar" "$(base_image_config)"
  touch "$images/packed"
}

# busybox, bash and the C and C++ libraries: all that a framework environment needs around it.
fill_base_image() {
  local root=$1 libraries applet
  mkdir -p "$root"/{bin,etc,root,usr,workspace}
  mkdir -m 1777 "$root/tmp"
  ln -s ../bin "$root/usr/bin"
  cp /bin/busybox /bin/bash "$root/bin"
  for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  mapfile -t libraries < <(
    ldd /bin/bash | grep -o '/[^ ]*'
    dpkg --listfiles libc6 libgcc-s1 libstdc++6 | grep -E -- '-linux-gnu/lib[^/]*\.so\.[0-9]+$'
  )
  printf '%s\n' "${libraries[@]}" | sort -u | xargs cp --dereference --parents --target-directory "$root"
  echo root:x:0:0:root:/root:/bin/sh >"$root/etc/passwd"
  echo root:x:0: >"$root/etc/group"
}

# Every environment is on PATH, so a pod chooses among them by what it mounts.
base_image_config() {
  jq -n '{Cmd: ["sh"], WorkingDir: "/workspace", Env: $ARGS.positional}' --args \
    "PATH=$("$E2E/environments" list | while read -r name; do printf %s "$ENVIRONMENTS/$name/bin:"; done)/usr/bin:/bin" \
    "LD_LIBRARY_PATH=$ENVIRONMENTS/xla/lib:$ENVIRONMENTS/xla-2.6/lib" \
    "I_MPI_ROOT=$ENVIRONMENTS/intelmpi" "FI_PROVIDER_PATH=$ENVIRONMENTS/intelmpi/lib" FI_PROVIDER=tcp \
    AWS_EC2_METADATA_DISABLED=true TPU_SKIP_MDS_QUERY=1 HF_HUB_OFFLINE=1
}

load() {
  local node
  if [ -n "$EXISTING" ]; then
    [ -n "${MUSTER_LOAD_IMAGE:-}" ] || die "set MUSTER_LOAD_IMAGE to a command that loads an image archive on the nodes"
    sh -c "$MUSTER_LOAD_IMAGE \"\$1\"" sh "$1"
    return
  fi
  for node in $(seq "$NODES"); do
    in_node "$node" ctr --namespace k8s.io images import - <"$1" >/dev/null
    # Images live in memory, so drop those that have just lost their tag.
    in_node "$node" ctr --namespace k8s.io images list |
      awk '$1 ~ /^sha256:/ {id[$3] = $1; next} {tagged[$3]} END {for (d in id) if (!(d in tagged)) print id[d]}' |
      while read -r image; do in_node "$node" ctr --namespace k8s.io images remove "$image" >/dev/null; done
  done
}
