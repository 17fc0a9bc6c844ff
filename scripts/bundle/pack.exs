# Copies the running Erlang system and the applications that the tests need into a folder, laid out
# as an Erlang root: mix run --no-start scripts/bundle/pack.exs FOLDER

[bundle] = System.argv()
root = Path.join(bundle, "erlang")

copy = fn from, to ->
  File.mkdir_p!(Path.dirname(Path.join(root, to)))
  File.cp_r!(from, Path.join(root, to), dereference_symlinks: true)
end

for program <- ~w(beam.smp erlexec erl_child_setup inet_gethost) do
  copy.(Path.join(System.fetch_env!("BINDIR"), program), "erts/#{program}")
end

copy.(Path.join(:code.root_dir(), "bin/start_clean.boot"), "bin/start.boot")

closure = fn closure, app, found ->
  if app in found or Application.ensure_loaded(app) != :ok do
    found
  else
    Enum.reduce(Application.spec(app, :applications), [app | found], &closure.(closure, &1, &2))
  end
end

# These serve downloads and tokenizers, link native libraries, and are never started by the tests.
unused = [:asn1, :castore, :crypto, :inets, :public_key, :rustler_precompiled, :ssl, :tokenizers]

apps =
  Enum.reduce([:rexla, :ex_unit, :bumblebee, :scholar], [], &closure.(closure, &1, &2)) -- unused

# The boot script finds the kernel in a folder that is named with its version.
for {app, folder} <- [{:rexla, "priv"} | Enum.map(apps, &{&1, "ebin"})] do
  copy.(Application.app_dir(app, folder), "lib/#{app}-#{Application.spec(app, :vsn)}/#{folder}")
end

# Doctests need the documentation; nothing needs the debug information.
beams = root |> Path.join("lib/*/ebin/*.beam") |> Path.wildcard() |> Enum.map(&to_charlist/1)
{:ok, _} = :beam_lib.strip_files(beams, [~c"Attr", ~c"CInf", ~c"Docs"])

# Stripping gzips each file, which would keep the archive's own compression from working across them.
for beam <- beams, do: File.write!(beam, :zlib.gunzip(File.read!(beam)))
