//! One link copies a database under load, and follows it.

use std::path::Path;
use std::time::{Duration, Instant};

use syncline_common::pg::Sql;
use syncline_common::pg::sandbox::Sandbox;
use syncline_common::{Fault, Result, Side};

use super::{connect, serve};
use crate::commands::run::main_link;

const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, owner text NOT NULL, balance bigint NOT NULL);
    CREATE TABLE transfers (id bigserial PRIMARY KEY, payer int REFERENCES accounts, payee int REFERENCES accounts, amount int);
    INSERT INTO accounts SELECT id, 'customer ' || id, 1000 FROM generate_series(1, 100000) AS id;";
const TRANSFERS: &str = "DO $$ DECLARE t public.transfers; BEGIN FOR i IN 1..200 LOOP
      INSERT INTO public.transfers (payer, payee, amount)
      VALUES (1 + floor(random() * 100000), 1 + floor(random() * 100000), random() * 100) RETURNING * INTO t;
      UPDATE public.accounts SET balance = balance - t.amount WHERE id = t.payer;
      UPDATE public.accounts SET balance = balance + t.amount WHERE id = t.payee;
      COMMIT;
    END LOOP; END $$";
const DIGEST: &str = "SELECT format('%s accounts holding %s, %s transfers, checksum %s', count(*), sum(balance),
      (SELECT count(*) FROM public.transfers),
      left(md5(sum(hashtextextended(a::text, 0)) || ' ' || (SELECT sum(hashtextextended(t::text, 0)) FROM public.transfers t)), 12))
    FROM public.accounts a";

/// Returns what it has found.
pub async fn show(source: &Sandbox, target: &Sandbox, folder: &Path, duration: Duration) -> Result<String> {
    let (from, to) = (source.url("postgres"), target.url("postgres"));
    let (mut source, mut target) =
        (connect(Side::Source, source, "postgres").await?, connect(Side::Target, target, "postgres").await?);
    source.run(&format!("SET search_path = public; SET synchronous_commit = off; {SCHEMA}")).await?;
    let command = format!("syncline run --source {from} \\\n             --target {to}");
    let heading = format!("Money moves between 100,000 accounts, while this copies and follows them:\n\n{command}\n");
    let load = async {
        let began = Instant::now();
        while began.elapsed() < duration {
            source.run(TRANSFERS).await?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    serve(folder, main_link(from, to)?, &heading, load).await?;
    let (there, here) = tokio::try_join!(source.value(DIGEST, &[]), target.value(DIGEST, &[]))?;
    let both =
        format!("source: {}\ntarget: {}", there.as_deref().unwrap_or_default(), here.as_deref().unwrap_or_default());
    if there == here {
        Ok(format!("{both}\nBoth sides are equal."))
    } else {
        Err(Fault::Refused(format!("the two sides differ:\n{both}")))
    }
}
