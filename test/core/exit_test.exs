Code.require_file("support.exs", __DIR__)

defmodule Rexla.ExitTest do
  # The simulator ends its process with the status 70 if its exit handler meets a call.
  use ExUnit.Case, async: true
  import Rexla.CoreSupport

  @moduletag :cuda

  # The card's thread and a dirty scheduler are busy from here on.
  @busy ~S"""
  {:ok, _} = Application.ensure_all_started(:rexla)
  add = Rexla.Executable.compile("graph main(%x: u8[2]) {\n%y = add %x, %x\nreturn %y\n}")
  x = Rexla.Buffer.from_binary(<<1, 2>>, {:u, 8}, {2})
  main = self()

  for work <- [fn -> Rexla.Executable.run(add, [x]) end, fn -> Rexla.Buffer.to_binary(x) end] do
    spawn(fn ->
      send(main, work.())
      Stream.run(Stream.repeatedly(work))
    end)

    receive do: (_ -> :ok)
  end
  """

  for {ending, status} <- [
        {":the_end_of_a_script", 0},
        {"System.halt(3)", 3},
        {"System.stop(4); Process.sleep(:infinity)", 4}
      ] do
    test "no thread is in the driver after #{ending}" do
      {output, status} = elixir(@busy <> unquote(ending), [{"REXLA_SIM_EXIT_MS", "100"}])
      assert status == unquote(status), output
    end
  end

  test "the card's thread stops with the application, and starts again with it" do
    in_new_vm do
      text = "graph main(%x: u8[1]) {\n%y = add %x, %x\nreturn %y\n}"
      names = fn -> Enum.map(Path.wildcard("/proc/self/task/*/comm"), &File.read/1) end

      for _ <- 1..2 do
        {:ok, _} = Application.ensure_all_started(:rexla)
        [y] = Executable.run(Executable.compile(text), [buffer(<<1>>)])
        assert eventually(fn -> {:ok, "rexla-queue\n"} in names.() end)
        :ok = Application.stop(:rexla)
        assert eventually(fn -> {:ok, "rexla-queue\n"} not in names.() end)
        assert Buffer.to_binary(y) == <<2>>
      end
    end
  end
end
