defmodule Rexla.CoreSupport do
  @moduledoc false
  # What the tests of the core share.

  import ExUnit.Assertions
  alias Rexla.{Buffer, Client}

  @doc "Whether `check` comes true within a time that only a fault would exceed."
  def eventually(check, tries \\ 3000) do
    check.() or (tries > 0 and Process.sleep(10) == :ok and eventually(check, tries - 1))
  end

  def allocated(client \\ Client.fetch!()), do: Client.get_memory_statistics(client).allocated

  @doc "The bytes of live buffers."
  def settled(client \\ Client.fetch!()) do
    Rexla.Sweeper.collect(:everyone)
    allocated(client)
  end

  @doc "The bytes of this VM that are in physical memory."
  def resident do
    text =
      case File.read("/proc/self/status") do
        {:ok, status} -> status |> String.split("VmRSS:") |> List.last()
        {:error, _} -> elem(System.cmd("ps", ["-o", "rss=", "-p", System.pid()]), 0)
      end

    1024 * elem(Integer.parse(String.trim_leading(text)), 0)
  end

  def buffer(data, opts \\ []), do: Buffer.from_binary(data, {:u, 8}, {byte_size(data)}, opts)
  def mebibytes(count), do: :binary.copy(:binary.copy(<<7>>, 1024), count * 1024)

  @doc "Runs `code` in a VM of its own, for settings that are read once. Gives its output and status."
  def elixir(code, env) do
    paths = Enum.flat_map(:code.get_path(), &["-pz", List.to_string(&1)])
    args = paths ++ ["-e", code <> "\nLogger.flush()"]
    # These tests are of the allocator that users get.
    env = [{"REXLA_CUDA_EXACT_ALLOCATIONS", nil} | env]
    System.cmd("elixir", args, env: env, stderr_to_stdout: true)
  end

  @doc "Runs a block of assertions that way, with these helpers, and gives its output."
  defmacro in_new_vm(env \\ [], do: block) do
    code = """
    import ExUnit.Assertions
    import Rexla.CoreSupport
    alias Rexla.{Buffer, Client, Executable}
    #{Macro.to_string(block)}
    """

    quote do: Rexla.CoreSupport.assert_passes(unquote(code), unquote(env))
  end

  def assert_passes(code, env) do
    helpers = "Code.require_file(#{inspect(__ENV__.file)})"

    {output, status} =
      elixir("#{helpers}; Code.eval_string(#{inspect(code, printable_limit: :infinity)})", env)

    assert status == 0, output
    output
  end
end
