# The context is a folder that holds the static binary: `cargo xtask image` makes it, as target/image.
# The binary has its TLS roots built in, so the image needs nothing else.
FROM scratch
LABEL org.opencontainers.image.title="stackslice" \
      org.opencontainers.image.description="A sampling profiler for Linux" \
      org.opencontainers.image.licenses="MIT OR Apache-2.0"
COPY stackslice /stackslice
ENTRYPOINT ["/stackslice"]
CMD ["agent"]
