defmodule Mix.Tasks.Rexla.Doctor do
  @shortdoc "Checks that Rexla works on this machine"

  @moduledoc """
  Reports the driver, the cards, the CPU and the cache, and runs test kernels on each client.

      mix rexla.doctor [--json] [--client NAME]

  Each problem comes with its remedy. The exit status is 1 if the default client does not work.
  With no configuration that client is the CPU wherever CUDA is not usable, so pass `--client cuda`
  to insist on the GPU.

    * `--json` - prints `t:Rexla.Doctor.report/0` as one line of JSON
    * `--client` - the client that must work

  The project's configuration is loaded, and of its applications only Rexla is started.
  """

  use Mix.Task

  @impl true
  def run(args) do
    opts =
      case OptionParser.parse(args, strict: [json: :boolean, client: :string]) do
        {opts, [], []} -> opts
        _ -> Mix.raise("usage: mix rexla.doctor [--json] [--client NAME]")
      end

    client = opts[:client] && opts[:client] |> String.trim_leading(":") |> String.to_atom()
    report = quietly(opts[:json], fn -> Rexla.Doctor.report(client: client) end)
    IO.puts(if opts[:json], do: JSON.encode!(report), else: Rexla.Doctor.format(report))
    if not report.ok, do: exit({:shutdown, 1})
  end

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
