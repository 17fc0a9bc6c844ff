defmodule Rexla.DumpTest do
  # The environment is global.
  use ExUnit.Case, async: false
  alias Rexla.{Buffer, Executable}

  @moduletag :tmp_dir

  @text """
  graph main(%x: u32[3]) {
    %y = add %x, %x
    %z = cumulative %y op=sum
    return %z
  }
  """

  defp dump_to(folder) do
    System.put_env("REXLA_DUMP", folder)
    on_exit(fn -> System.delete_env("REXLA_DUMP") end)
  end

  test "REXLA_DUMP gets a graph that compiles again, the plan, and a GPU's PTX", %{tmp_dir: root} do
    dump_to(Path.join(root, "new"))
    %{client: client} = for(_ <- 1..2, do: Executable.compile(@text, cache: false)) |> hd()
    assert [folder] = Path.wildcard(Path.join(root, "new/#{client.platform}-*"))
    read = &File.read!(Path.join(folder, &1))

    again = Executable.compile(read.("program.graph"))
    [sums] = Executable.run(again, [<<1::32-little, 2::32-little, 3::32-little>>])
    assert Buffer.to_binary(sums) == <<2::32-little, 6::32-little, 12::32-little>>

    assert read.("plan.txt") =~
             ~r/launch kernel 0 on .*launch kernel 1 on .*kernel 0 \(add\).*Scan/s

    if client.platform == :cuda do
      assert read.("kernel-0.ptx") =~ ".entry"
      assert Path.wildcard(Path.join(folder, "kernel-1*.ptx")) != []
    else
      assert Enum.sort(File.ls!(folder)) == ["plan.txt", "program.graph"]
    end
  end

  test "a folder that cannot be written is an error that names it", %{tmp_dir: root} do
    File.write!(file = Path.join(root, "file"), "")
    dump_to(file)
    error = assert_raise ArgumentError, fn -> Executable.compile(@text, cache: false) end
    assert error.message =~ "REXLA_DUMP is set, but #{file}/"
  end
end
