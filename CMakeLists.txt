cmake_minimum_required(VERSION 3.18)
project(overspill LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Overspill runs on Linux only. On Windows, install it inside WSL 2.")
endif()

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS native/*.c)

add_library(overspill SHARED ${sources})
set_target_properties(overspill PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_definitions(overspill PRIVATE _GNU_SOURCE)
target_compile_options(overspill PRIVATE -Wall -Wextra -Werror)
target_link_libraries(overspill PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS overspill LIBRARY DESTINATION overspill)
