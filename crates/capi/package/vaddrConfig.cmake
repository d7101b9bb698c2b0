# Provides vaddr::vaddr (shared) and vaddr::vaddr_static.
get_filename_component(_vaddr_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET vaddr::vaddr)
  add_library(vaddr::vaddr SHARED IMPORTED)
  set_target_properties(vaddr::vaddr PROPERTIES
    IMPORTED_LOCATION "${_vaddr_prefix}/lib/libvaddr.so"
    IMPORTED_SONAME libvaddr.so
    INTERFACE_INCLUDE_DIRECTORIES "${_vaddr_prefix}/include")

  add_library(vaddr::vaddr_static STATIC IMPORTED)
  set_target_properties(vaddr::vaddr_static PROPERTIES
    IMPORTED_LOCATION "${_vaddr_prefix}/lib/libvaddr.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_vaddr_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")
endif()

unset(_vaddr_prefix)
