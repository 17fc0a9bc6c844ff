# Lays out the package's folder and prints its path. Each library is named for its platform:
#   mix run --no-compile --no-start scripts/lib/assemble.exs OUTPUT LIBRARY...

alias Rexla.Build.{Prebuilt, Sources}

[output | libraries] = System.argv()
project = Mix.Project.config()
package = Path.join(output, "rexla-#{project[:version]}")

copy = fn from, to ->
  to = Path.join(package, to)
  File.mkdir_p!(Path.dirname(to))
  File.cp!(from, to)
end

cargo = fn args ->
  {text, 0} = System.cmd("cargo", args, cd: package)
  text
end

File.rm_rf!(package)
for file <- Sources.files(project[:package][:files] -- ["prebuilt"]), do: copy.(file, file)
for library <- libraries, do: copy.(library, Prebuilt.path(Path.basename(library)))

# This also drops the simulator from Cargo.lock, which a user's build would otherwise rewrite.
linux = ~w(--filter-platform x86_64-unknown-linux-gnu --filter-platform aarch64-unknown-linux-gnu)
crates = JSON.decode!(cargo.(~w(metadata --format-version 1) ++ linux))["packages"]

# The licences of the crates ask that their text goes with a binary.
notices =
  for %{"source" => source} = crate when source != nil <- crates do
    folder = Path.dirname(crate["manifest_path"])
    files = folder |> File.ls!() |> Enum.filter(&(&1 =~ ~r/^(licen[cs]e|copying|notice)/i))
    paths = Sources.files(Enum.map(files, &Path.join(folder, &1)))
    title = "#{crate["name"]} #{crate["version"]}: #{crate["license"]}"

    [
      ["==== ", title, "\n", Enum.join(crate["authors"], ", "), "\n\n"],
      Enum.map(paths, &[File.read!(&1), "\n"])
    ]
  end

heading =
  "The libraries hold code of Rust's standard library (MIT OR Apache-2.0) and of these crates, or some of them.\n\n"

File.write!(Path.join(package, "prebuilt/LICENSES"), [heading | notices])
File.cd!(package, fn -> Prebuilt.write_index(Enum.map(libraries, &Path.basename/1)) end)
IO.puts(package)
