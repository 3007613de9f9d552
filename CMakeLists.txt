cmake_minimum_required(VERSION 3.18)
project(overspill LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Overspill runs on Linux only. On Windows, install it inside WSL 2.")
endif()

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS native/*.c)
file(GLOB interposer_sources CONFIGURE_DEPENDS native/interposer/*.c)

add_library(overspill SHARED ${sources})
add_library(interposer SHARED ${interposer_sources})
foreach(target overspill interposer)
  set_target_properties(${target} PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
  target_compile_definitions(${target} PRIVATE _GNU_SOURCE)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Werror)
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endforeach()

# The interposer takes the driver's name, and finds what it needs among the links that the launcher
# makes beside it: the real driver, which then answers for every function that is not wrapped, and
# itself as libcuda.so, for programs that ask by that name. Empty libraries stand in for both here.
file(WRITE ${CMAKE_BINARY_DIR}/empty.c "typedef int empty;\n")
add_library(cuda_real SHARED ${CMAKE_BINARY_DIR}/empty.c)
add_library(cuda SHARED ${CMAKE_BINARY_DIR}/empty.c)
set_target_properties(interposer PROPERTIES
  NO_SONAME ON INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
target_link_options(interposer PRIVATE
  LINKER:-soname,libcuda.so.1,-Bsymbolic,--no-as-needed,--disable-new-dtags,-z,nodelete)
target_link_libraries(interposer PRIVATE overspill cuda_real cuda)

install(TARGETS overspill interposer LIBRARY DESTINATION overspill)
