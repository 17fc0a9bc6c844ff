# Runs Dialyzer on Rexla's compiled `lib`: mix run --no-start scripts/lib/dialyzer.exs PLT_FOLDER
# Dialyzer comes with Erlang, so this needs no Hex package.

Mix.ensure_application!(:dialyzer)
Mix.ensure_application!(:crypto)

apps = ~w(erts kernel stdlib crypto elixir logger mix nx complex telemetry kino axon safetensors)a
folders = for app <- apps, is_list(folder = :code.lib_dir(app)), do: folder ++ ~c"/ebin"

[plt_folder] = System.argv()
plt = to_charlist(Path.join(plt_folder, "#{:erlang.phash2({System.version(), folders})}.plt"))

if not File.exists?(plt) do
  IO.puts("Building Dialyzer's table of Erlang, Elixir and Nx in #{plt}")
  File.mkdir_p!(plt_folder)
  :dialyzer.run(analysis_type: :plt_build, output_plt: plt, files_rec: folders)
end

warnings = :dialyzer.run(plts: [plt], files_rec: [to_charlist(Mix.Project.compile_path())])
Enum.each(warnings, &IO.puts(:dialyzer.format_warning(&1, filename_opt: :fullpath)))
IO.puts("Dialyzer: #{length(warnings)} warnings")
if warnings != [], do: System.halt(1)
