//! `muster submit`: creates a job from files and flags, under a fresh name and with a folder's code.

mod create;
mod folder;
mod ignored;
pub mod name;
mod sweep;

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use self::create::Archive;
use super::cluster::{self, Connection};
use super::job::Handle;
use super::manifest::{self, Manifest, Planned, Reading};
use super::setting::Settings;
use super::signals::{self, Signals};
use super::sweep::screen;
use super::{logs, output};
use crate::api::Code;
use crate::json::put;

#[derive(clap::Args)]
pub struct Options {
    /// A job or a sweep, or part of one; each later file is laid over the earlier ones
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// The job's exact name [default: that in the file, or the folder's, with five random characters]
    #[arg(long)]
    name: Option<String>,
    /// A folder to send with the job, in which its command then starts
    #[arg(long, value_name = "DIR")]
    code: Option<PathBuf>,
    /// The container image
    #[arg(long, required_unless_present = "filename")]
    image: Option<String>,
    /// The number of pods
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    replicas: Option<u32>,
    /// The GPUs of each pod; 0 runs it on the CPU
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    #[command(flatten)]
    settings: Settings,
    /// Print the objects, and create nothing
    #[arg(long, conflicts_with = "follow")]
    dry_run: bool,
    /// Then print its output, and exit as it did; Ctrl-C leaves it running
    #[arg(long)]
    follow: bool,
    /// The operator's settings, to take into account
    #[arg(long, value_name = "FILE")]
    site: Option<PathBuf>,
    /// What to run, in place of the files' command and args
    #[arg(last = true)]
    command: Vec<String>,
    #[command(flatten)]
    sweep: sweep::Options,
}

pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<u8> {
    let mut reading = Reading::from_layers(&options.filename)?;
    reading.site = manifest::read_site(options.site.as_deref())?;
    let manifest = reading.manifests.first_mut().context("there is no job")?;
    manifest.change_by_flag(|job| job.spec_mut().into_iter().for_each(|spec| edit(spec, options)));
    let name = options.name.clone().unwrap_or_else(|| name::fresh(manifest, options.code.as_deref()));
    name::make_new(&mut manifest.json, &name);
    options.sweep.apply(manifest)?;
    options.settings.apply(manifest);
    // `--set metadata.name` may have changed it.
    let name = manifest.json["metadata"]["name"].as_str().map_or(name, str::to_owned);
    if options.code.is_some() {
        // The job is checked before the folder is packed, and so with an archive that stands in for it.
        set_code(manifest, Some(&Archive::new(&name, vec![0])));
    }
    reading.place_jobs(cluster.namespace.as_deref());
    if let Some(Planned::Sweep(plan)) = reading.valid_plans()?.first() {
        output::note(format_args!("up to {}: {}", output::count(plan.trials, "trial"), screen::search(plan)));
    }
    let mut manifest = reading.manifests.pop().context("there is no job")?;
    let packed = options.code.as_deref().map(folder::pack).transpose()?;
    if options.dry_run {
        return print_objects(manifest, packed.map(|bytes| Archive::new(&name, bytes))).map(|()| 0);
    }

    let mut cluster = cluster.connect().await?;
    if let Some(namespace) = manifest.json["metadata"]["namespace"].as_str() {
        cluster.namespace = namespace.into();
    }
    // Code that another job owns would go with that job, so the new one gets a copy.
    let packed = match (packed, serde_json::from_value::<Code>(manifest.spec()["code"].clone())) {
        (None, Ok(code)) => Some(create::download(&cluster, &code).await?),
        (packed, _) => packed,
    };
    let archive = packed.map(|bytes| Archive::new(&name, bytes));
    set_code(&mut manifest, archive.as_ref());

    let mut signals = Signals::catch()?;
    if let Some(signal) = create::create(&cluster, &manifest, archive.as_ref(), &mut signals).await? {
        return Ok(signals::exit_code(signal));
    }
    output::print(format!("{name}\n"))?;
    if options.follow { follow(name, cluster, manifest.is_sweep(), &mut signals).await } else { Ok(0) }
}

async fn follow(name: String, cluster: Connection, is_sweep: bool, signals: &mut Signals) -> Result<u8> {
    let place = format!("{name} -n {}", cluster.namespace);
    let (noun, follower) = if is_sweep { ("sweep", "status -w") } else { ("job", "logs -f") };
    let ended = async {
        match is_sweep {
            true => super::sweep::Handle { name, cluster }.follow().await,
            false => logs::follow_all(&Handle { name, cluster }).await,
        }
    };
    tokio::select! {
        code = ended => code,
        signal = signals.next() => {
            let ways = format!("`muster {follower} {place}` follows it, and `muster suspend {place}` stops it");
            output::note(format_args!("the {noun} goes on: {ways}"));
            Ok(signals::exit_code(signal))
        }
    }
}

fn set_code(manifest: &mut Manifest, archive: Option<&Archive>) {
    if let Some((spec, archive)) = manifest.spec_mut().zip(archive) {
        spec["code"] = json!(archive.code());
    }
}

fn edit(spec: &mut Value, options: &Options) {
    if let Some(image) = &options.image {
        spec["image"] = json!(image);
    }
    if let Some(replicas) = options.replicas {
        spec["replicas"] = json!(replicas);
        if let Some(wanted) = spec.pointer_mut("/elastic/maxReplicas") {
            *wanted = json!(replicas);
        }
    }
    let has_gpus = spec["accelerator"]["type"].as_str().is_some_and(|kind| kind.eq_ignore_ascii_case("GPU"));
    match options.gpus {
        None => {}
        Some(0) => put(spec, &["accelerator"], Value::Null),
        Some(count) if has_gpus => put(spec, &["accelerator", "count"], count.into()),
        Some(count) => spec["accelerator"] = json!({"type": "GPU", "count": count}),
    }
    if !options.command.is_empty() {
        // In a manifest `$$` stands for `$`, so a shell's `$$` is doubled.
        spec["command"] = options.command.iter().map(|word| word.replace("$$", "$$$$")).collect();
        put(spec, &["args"], Value::Null);
    }
}

/// The job comes last, where a terminal still shows it.
fn print_objects(mut manifest: Manifest, archive: Option<Archive>) -> Result<()> {
    set_code(&mut manifest, archive.as_ref());
    let secrets = archive.map(|archive| archive.secrets(&manifest.json["metadata"]["namespace"], None));
    for object in secrets.iter().flatten().chain([&manifest.json]) {
        output::print(format!("---\n{}", output::yaml(object)?))?;
    }
    Ok(())
}
