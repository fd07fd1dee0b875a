use std::path::Path;

use syncline_common::definition::Label;
use syncline_common::identity::Credentials;
use syncline_common::member::{self, CONTROL_FILE, NODE_FILE, Stored};
use syncline_common::{Fault, Result, folder};

use crate::print;

#[derive(clap::Args)]
pub struct Options {
    /// What `syncline token admin` or `syncline token viewer` printed
    token: String,
    /// The name by which `node list` shows this login, and `node remove` revokes it
    #[arg(long)]
    name: Option<Label>,
}

pub async fn run(options: Options, folder: &Path) -> Result<()> {
    let token = Credentials::from_token(&options.token)?;
    let identity = token.certified()?.identity;
    let role = identity.role;
    if role.is_node() {
        return Err(Fault::Usage(format!("that token is for a node: use it with `syncline {role} --join`")));
    } else if folder::load::<Stored>(&folder.join(NODE_FILE))?.is_some_and(|node| node.authority.is_some()) {
        return Err(Fault::Refused("a coordinator's data folder needs no login: give another --data-dir".into()));
    }
    folder::create(folder)?;
    let name =
        options.name.map_or_else(|| format!("{role}-{:06x}", identity.id >> 40).parse(), Ok).map_err(Fault::Usage)?;
    member::join(&folder.join(CONTROL_FILE), token, name.clone(), None).await?;
    print::out(format_args!("logged in as {name}, with the role {role}"));
    Ok(())
}
