defmodule Mix.Tasks.Rexla.Doctor do
  @shortdoc "Checks that Rexla works on this machine"

  @moduledoc """
  Reports the driver, the cards, the CPU and the cache, and runs test kernels on each client.

      mix rexla.doctor [--json] [--client NAME]
      mix rexla.doctor --full [--only FAMILY]... [--quick] [--json] [--client NAME]

  Each problem comes with its remedy. The exit status is 1 if the default client does not work.
  With no configuration that client is the CPU wherever CUDA is not usable, so pass `--client cuda`
  to insist on the GPU.

    * `--json` - prints `t:Rexla.Doctor.report/0` as one line of JSON
    * `--client` - the client that must work
    * `--full` - also checks every family of GPU kernels against the CPU and measures the card, as
      `Rexla.Doctor.full_report/1` describes. The status is 1 on any difference or fallback, and
      with no card. Progress goes to standard error, and the report is safe to paste into a bug
    * `--only` - checks this family alone; it may be repeated
    * `--quick` - leaves out the large cases, and makes the measurements tiny

  The project's configuration is loaded, and of its applications only Rexla is started.
  """

  use Mix.Task

  @usage "usage: mix rexla.doctor [--json] [--client NAME] [--full [--only FAMILY]... [--quick]]"
  @switches [json: :boolean, client: :string, full: :boolean, only: :keep, quick: :boolean]

  @impl true
  def run(args) do
    opts =
      case OptionParser.parse(args, strict: @switches) do
        {opts, [], []} -> opts
        _ -> Mix.raise(@usage)
      end

    if !opts[:full] && (opts[:only] || opts[:quick]), do: Mix.raise(@usage)
    report = quietly(opts[:json], fn -> report(opts) end)
    IO.puts(if opts[:json], do: JSON.encode!(report), else: Rexla.Doctor.format(report))
    if not report.ok, do: exit({:shutdown, 1})
  end

  defp report(opts) do
    client = opts[:client] && name(opts[:client])
    if opts[:full], do: full_report(client, opts), else: Rexla.Doctor.report(client: client)
  end

  defp full_report(client, opts) do
    only = opts[:only] && for({:only, family} <- opts, do: name(family))
    quick = Keyword.get(opts, :quick, false)
    Rexla.Doctor.full_report(client: client, only: only, quick: quick, progress: :stderr)
  rescue
    error in ArgumentError -> Mix.raise(Exception.message(error))
  end

  defp name(text), do: text |> String.trim_leading(":") |> String.to_atom()

  # The log would only repeat the report, and neither it nor Mix's progress may come between JSON
  # and its reader.
  defp quietly(json?, fun) do
    shell = Mix.shell()

    try do
      if json?, do: Mix.shell(Mix.Shell.Quiet)
      Mix.Task.run("app.config")
      Logger.put_application_level(:rexla, :none)
      fun.()
    after
      Logger.delete_application_level(:rexla)
      Mix.shell(shell)
    end
  end
end
