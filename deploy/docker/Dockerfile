# Build it from the top of the checkout:  docker build --file deploy/docker/Dockerfile --tag syncline .
# Both bases must be of the same release of Debian.
ARG BUILD_BASE=rust:1.100-trixie
ARG RUNTIME_BASE=debian:trixie-slim

FROM ${BUILD_BASE} AS build
LABEL syncline.stage=build
# A binary in the build context to take in place of compiling one, such as target/package/syncline.
ARG BINARY=
WORKDIR /source
COPY . .
RUN if [ -z "$BINARY" ]; then cargo build --release --locked && strip target/release/syncline; fi \
 && install "${BINARY:-target/release/syncline}" /syncline

FROM ${RUNTIME_BASE}
# pg_dump creates the target's missing tables, and must be at least as new as the source.
ARG PG_MAJOR=18
RUN set -e; export DEBIAN_FRONTEND=noninteractive; \
    packages="ca-certificates curl postgresql-client-$PG_MAJOR"; \
    if ! dpkg --status $packages >/dev/null 2>&1; then \
        apt-get update; \
        if ! apt-get install --simulate $packages >/dev/null 2>&1; then \
            apt-get install --yes --no-install-recommends ca-certificates postgresql-common; \
            /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y; \
        fi; \
        apt-get install --yes --no-install-recommends $packages; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    useradd --uid 7420 --user-group --no-create-home --home-dir /var/lib/syncline syncline; \
    install --directory --owner syncline --group syncline --mode 700 /var/lib/syncline
COPY --from=build /syncline /usr/local/bin/syncline

USER 7420:7420
# The health check needs the listener. It takes `--env SYNCLINE_METRICS=0.0.0.0:9420` for others to reach it.
ENV SYNCLINE_DATA_DIR=/var/lib/syncline SYNCLINE_METRICS=127.0.0.1:9420
VOLUME /var/lib/syncline
EXPOSE 7420/udp 9420
HEALTHCHECK --interval=5s --timeout=3s --start-period=10s \
    CMD case $SYNCLINE_METRICS in *:*) host= ;; *) host=127.0.0.1: ;; esac; \
        curl --fail --silent --show-error --noproxy '*' "http://$host$SYNCLINE_METRICS/healthz"
ENTRYPOINT ["syncline"]
CMD ["--help"]
