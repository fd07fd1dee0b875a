# Each target finds PostgreSQL's server programs, or installs them. PG_BIN chooses an installation.

.PHONY: demo test soak fuzz bench deb test-deploy

demo:
	@scripts/install-prerequisites
	cargo run --release --locked -- demo

test:
	@scripts/install-prerequisites --for-tests
	cargo test --workspace --locked --test e2e --test deploy
	@# The campaign mostly waits, so the unit tests run beside it.
	cargo test --workspace --locked --lib --bins & cargo test --workspace --locked --test soak; \
		campaign=$$?; wait $$! && exit $$campaign

# SEED chooses another campaign.
FAULTS ?= 1000
soak:
	@scripts/install-prerequisites --for-tests
	FAULTS=$(FAULTS) cargo test --release --locked --test soak -- --nocapture

# Needs a C++ compiler.
fuzz:
	scripts/fuzz

bench:
	@scripts/install-prerequisites
	cargo bench --locked --bench race

deb:
	cargo build --release --locked
	deploy/debian/build target/release/syncline target/package

# Needs Debian, root, Docker with Compose, debootstrap and dpkg-dev. It tests the last commit.
test-deploy:
	@scripts/install-prerequisites
	tests/deploy/cargo-install target/package/installed
	tests/deploy/package target/package/installed
	tests/deploy/compose target/package/installed
