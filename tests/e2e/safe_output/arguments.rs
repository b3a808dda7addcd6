//! A capture keeps the program, and the arguments that name a file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use stackslice_tests::harness::Need::{Host, Privileges, Program, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::offline::inspect;
use stackslice_tests::process::run;
use stackslice_tests::target::Target;
use stackslice_tests::{profiler, programs, test};
use tempfile::TempDir;

use super::{prepare, stackslice};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_descendants_arguments_are_judged_in_its_own_folder, Privileges, Host, Program("chain")),
        test!(a_path_is_judged_in_its_processs_own_root, Privileges, Tool("chroot"), Program("chain-static")),
        test!(a_title_is_cut_to_the_programs_name, Privileges, Host, Program("chain")),
    ]
}

fn arguments_of_app(dir: &Path) -> Result<Value> {
    let capture = dir.join("x.slices");
    ensure!(fs::metadata(&capture)?.mode() & 0o777 == 0o600);
    let events = Value::from(inspect("events", &capture, &[])?).to_string();
    ensure!(!events.contains("hunter2"), "the secret is among the events");
    let mut rows = inspect("processes", &capture, &[])?.into_iter();
    Ok(rows.find(|row| row["name"] == "app").context("no app")?["arguments"].take())
}

fn a_descendants_arguments_are_judged_in_its_own_folder() -> Result<()> {
    let dir = TempDir::new()?;
    let script = r#"mkdir sub; cp "$1" sub/app; touch sub/lvm.c hunter2
        echo 'cd sub; PACE_MS=500 ./app --password=hunter2 -p hunter2 lvm.c "" /etc/passwd; true' > job.sh"#;
    prepare(dir.path(), script)?;
    run(&mut stackslice(dir.path(), "-o x.slices -- sh job.sh"))?.success()?;
    let kept = arguments_of_app(dir.path())?;
    ensure!(kept == json!(["./app", "lvm.c", "/etc/passwd"]), "{kept}");
    Ok(())
}

fn a_path_is_judged_in_its_processs_own_root() -> Result<()> {
    let dir = TempDir::new()?;
    programs::copy("chain-static", &dir.path().join("app"))?;
    fs::write(dir.path().join("inside.conf"), "")?;
    let mut app = programs::command_at("/app".as_ref());
    app.args(["/inside.conf", "/etc/passwd", "hunter2"]).current_dir(&dir);
    let target = Target::start(&mut profiler::wrapped(&["chroot", "."], &app))?;
    run(&mut stackslice(dir.path(), &format!("-d 50ms -o x.slices --pid {}", target.pid())))?.success()?;
    let kept = arguments_of_app(dir.path())?;
    ensure!(kept == json!(["/app", "/inside.conf"]), "{kept}");
    Ok(())
}

fn a_title_is_cut_to_the_programs_name() -> Result<()> {
    let dir = TempDir::new()?;
    programs::copy("chain", &dir.path().join("app"))?;
    let target = Target::start(programs::command_at(&dir.path().join("app")).arg0("app: master --password hunter2"))?;
    run(&mut stackslice(dir.path(), &format!("-d 50ms -o x.slices --pid {}", target.pid())))?.success()?;
    let kept = arguments_of_app(dir.path())?;
    ensure!(kept == json!(["app:"]), "{kept}");
    Ok(())
}
