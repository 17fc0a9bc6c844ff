defmodule Rexla.ResourceLimitTest do
  use ExUnit.Case, async: true

  @moduletag :host_only
  @moduletag skip: :os.type() != {:unix, :linux}

  # Each round fills memory, and then compiles new programs while all of it is still held.
  @code ~S"""
  iota = &Rexla.Executable.compile("graph main() {\n%y = iota : u8[#{&1}]\nreturn %y\n}", client: :host)

  fill = fn fill, executable, held ->
    case (try do: Rexla.Executable.run(executable, []), rescue: (Rexla.OutOfMemoryError -> nil)) do
      nil -> held
      buffers -> fill.(fill, executable, buffers ++ held)
    end
  end

  for {bytes, round} <- Enum.with_index([20_000_000, 500_000]) do
    held = fill.(fill, iota.(bytes), [])
    true = length(held) * bytes > 50_000_000

    (4 * round + 1)..(4 * round + 4)
    |> Task.async_stream(&{&1, Rexla.Executable.run(iota.(&1), [])}, max_concurrency: 4, timeout: :infinity)
    |> Enum.each(fn {:ok, {count, [y]}} ->
      true = Rexla.Buffer.to_binary(y) == :binary.list_to_bin(Enum.to_list(0..(count - 1)))
    end)

    Enum.each(held, &Rexla.Buffer.deallocate/1)
  end
  """

  test "under ulimit -d, running out of memory leaves room to compile and run small programs" do
    paths = Enum.flat_map(:code.get_path(), &["-pz", List.to_string(&1)])
    args = ["-c", ~S(ulimit -d 800000 && exec elixir "$@"), "sh"] ++ paths ++ ["-e", @code]
    # Each scheduler's stack counts against the limit.
    env = [{"ELIXIR_ERL_OPTIONS", "+S 2 +SDcpu 2"}, {"REXLA_CPU_THREADS", "2"}]
    {output, status} = System.cmd("sh", args, env: env, stderr_to_stdout: true)
    assert status == 0, output
  end
end
