# The binaries are static and built beforehand: `make image` does both steps.
FROM scratch
COPY dist/bin/muster dist/bin/muster-agent /
USER 65532:65532
ENTRYPOINT ["/muster"]
