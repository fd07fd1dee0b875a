# Each target finds PostgreSQL's server programs, or installs them. PG_BIN chooses an installation.

.PHONY: demo test

demo:
	@scripts/install-prerequisites
	cargo run --release --locked -- demo

test:
	@scripts/install-prerequisites --for-tests
	cargo test --workspace --locked
